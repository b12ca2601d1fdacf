import json
import re

import jsonschema
import pytest
import torch

from specflow import UserError
from specflow.base.decode_requests import Drafting, Request
from specflow.data.readers import Source, read_chats
from specflow.decoding.loop import Decoder
from specflow.grammars.source import check_grammar, grammar_error
from specflow.grammars.state import Grammars
from tests.support import ROOT, chat, questions, read_lines, write_lines

EXAMPLES = ROOT / "examples" / "grammars"
PAIRS = 'root ::= ( [a-z] "=" [0-9] ";" ){4}'
SCHEMA = {"type": "object", "properties": {"b": {"const": None}, "a": {"type": "boolean"}}}
PARSES = {
    "json": lambda text: isinstance(json.loads(text), dict),
    "json_arr": lambda text: isinstance(json.loads(text), list),
    "json_array": lambda text: isinstance(json.loads(text), list),
    "list": lambda text: re.fullmatch(r"(- [^\r\n\x0b\x0c\x85\u2028\u2029]+\n)+", text),
}


def finished_replies(runner, proposers, template, grammar, monkeypatch):
    """Sampled, from a target that is nudged towards the tokens that close things."""
    nudge = torch.zeros(320)
    nudge[template.encode('"]}\n=)')], nudge[2] = 45, 60
    logits = runner.logits
    monkeypatch.setattr(runner, "logits", lambda output: logits(output) + nudge)
    requests = [Request([1, 9, 9 + n], 250, [2], 14.0, seed=n, grammar=grammar) for n in range(8)]
    replies = Decoder(runner, 8, Drafting(2, 2, lookup=(2, 3)), proposers["eagle3"]).decode(
        requests
    )
    monkeypatch.undo()
    return [template.decode(r.tokens[:-1]) for r in replies if r.tokens[-1] == 2]


@pytest.mark.parametrize("source", ["examples", "shared"])
def test_replies_parse(request, runner, proposers, template, monkeypatch, source):
    shared = source == "shared"
    folder = request.getfixturevalue("shared_data") / "grammars" if shared else EXAMPLES
    files = sorted(folder.glob("*.gbnf"))
    assert len(files) >= 2
    for file in files:
        grammar = check_grammar(str(file), "grammar")
        texts = finished_replies(runner, proposers, template, grammar, monkeypatch)
        # No reply to arithmetic.gbnf can end: docs/grammars.md has the reason.
        assert bool(texts) == (file.stem != "arithmetic"), file
        assert all(PARSES[file.stem](text) for text in texts), (file, texts)


@pytest.mark.full
def test_replies_validate_or_the_schema_is_refused(
    shared_data, runner, proposers, template, monkeypatch
):
    files, refused = sorted((shared_data / "schemas").glob("*.json")), []
    for file in files:
        try:
            grammar = check_grammar(str(file), "grammar")
        except UserError as error:
            assert file.name in str(error)
            refused.append(str(error))
            continue
        texts = finished_replies(runner, proposers, template, grammar, monkeypatch)
        assert texts, file
        for text in texts:
            jsonschema.validate(json.loads(text), json.loads(grammar))
    print(*refused, sep="\n")
    assert len(refused) < len(files) / 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "neither"),
        ("[1, 2]", "neither"),
        ('{"type": "object",\n}', "line 2"),
        ('{"type": "thing"}', "thing"),
        ('{"$ref": "http://127.0.0.1:9/schema.json"}', "127.0.0.1"),
        ('{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ("root ::= missing", "missing"),
        ('start ::= "a"', "no rule named root"),
        ('root ::= ( "a"', "GBNF"),
        ("root ::= " + "(" * 100 + '"a"' + ")" * 100, "64 levels"),
        ('{"not":' * 5000 + "{}" + "}" * 5000, "64 levels"),
        ('root ::= "' + "a" * 300_000 + '"', "262144 characters"),
    ],
    ids=range(12),
)
def test_a_bad_grammar_is_refused_before_any_stage(run, tmp_path, text, words):
    (tmp_path / "bad.gbnf").write_text(text)
    for setting in ("eval.grammar", "generate.grammar"):
        refused = run(f"{setting}={tmp_path / 'bad.gbnf'}").refused(setting, "bad.gbnf", words)
        assert refused.ran == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ['# größe\nroot ::= "é"\n', '{\n"const": "é"\n}\n'])
def test_grammars_as_editors_save_them(tmp_path, encoding, text):
    (tmp_path / "g.txt").write_text(text, encoding, newline="\r\n")
    assert check_grammar(str(tmp_path / "g.txt"), "grammar") == text.strip()


@pytest.mark.parametrize("offset", [4094, 4095, 4096])
def test_an_accent_across_byte_4096(tmp_path, offset):
    rule = '\nroot ::= "caf'
    text = "#" * (offset - len(rule)) + rule + 'é"'
    (tmp_path / "g.gbnf").write_text(text, "utf-8")
    assert check_grammar(str(tmp_path / "g.gbnf"), "grammar") == text


def test_rows_carry_their_own_grammar(tmp_path):
    wrapped = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    forms = [{"json_schema": SCHEMA}, {"Grammar": json.dumps(SCHEMA)}, {"response_format": wrapped}]
    forms += [{"grammar": PAIRS}, {"response_format": {"type": "json_object"}}]
    forms += [{"response_format": {"type": "text"}}, {"grammar": ""}, {}]
    path = write_lines(tmp_path / "rows.jsonl", [chat("Hi", **form) for form in forms])
    assert [row.grammar for row in read_chats([Source(path=str(path))], 0)] == [
        *[json.dumps(SCHEMA)] * 3,
        *(PAIRS, '{"type": "object"}', None, None, None),
    ]


def test_evaluate_follows_each_rows_grammar_or_the_runs(run, tmp_path, template):
    (tmp_path / "g.gbnf").write_text(PAIRS)
    rows = [chat("a"), chat("b", grammar='root ::= "own"'), chat("c", grammar="root ::= x")]
    prompts = write_lines(tmp_path / "prompts.jsonl", rows)
    done = run("draft=ngram", f"eval.prompts={prompts}", f"eval.grammar={tmp_path / 'g.gbnf'}").ok()
    outputs = read_lines(done.path("evaluate") / "outputs.jsonl")
    texts = [row["messages"][-1]["content"] for row in outputs]
    assert re.fullmatch("([a-z]=[0-9];){4}", texts[0]) and texts[1:] == ["own"]
    assert done.metrics("evaluate")["skipped_prompts"] == 1
    (tmp_path / "g.gbnf").write_text('root ::= "new"')
    again = run("draft=ngram", f"eval.prompts={prompts}", f"eval.grammar={tmp_path / 'g.gbnf'}")
    assert again.ran == ["evaluate"]


@pytest.mark.full
def test_training_under_a_grammar_is_predicted_and_pays_in_vllm(run, tmp_path, debug_run):
    """The drafter is blind in both engines, so all that it knows of the grammar it has learnt."""
    grammar = tmp_path / "g.gbnf"
    grammar.write_text(PAIRS)
    trained = run(f"generate.grammar={grammar}", "eval.mask_draft=false").ok()
    blind = trained.metrics("evaluate")
    assert blind["comparable"] and blind["constrained_prompts"] == blind["prompts"]
    assert blind["acceptance_length"] == pytest.approx(blind["predicted_acceptance_length"])
    assert "guidance" in blind["serve_command"]
    aware = run(f"generate.grammar={grammar}").ok().metrics("evaluate")
    assert aware["not_comparable_because"] == "eval.mask_draft"
    unaware = [f"draft.path={debug_run.path('convert') / 'speculators'}", "pipeline=evaluate"]
    free = run(*unaware, f"eval.grammar={grammar}", "eval.mask_draft=false").ok()
    assert free.metrics("evaluate")["acceptance_length"] < 1.3 < 2 < blind["acceptance_length"]

    # With the draft that knows nothing, the grammar trims most drafts: the counters would mislead.
    in_vllm = ["engine=vllm", "eval.concurrency=4", "eval.repeats=1"]
    served = run(*unaware, f"eval.grammar={grammar}", *in_vllm).ok()
    outputs = [read_lines(done.path("evaluate") / "outputs.jsonl") for done in (served, free)]
    assert outputs[0] == outputs[1]
    assert served.metrics("evaluate")["identical_outputs"] == 1


def test_the_teacher_is_constrained_per_row(run, tmp_path, tiny, template):
    from specflow.grammars.state import Grammars
    from specflow.states.corpus import Corpus
    from specflow.states.sources import StoredStates
    from specflow.training.data_module import Constraints, Split

    rows = [row | {"grammar": PAIRS} if n % 2 else row for n, row in enumerate(questions(12))]
    made = run(f"data.path={write_lines(tmp_path / 'rows.jsonl', rows)}", "until=generate").ok()
    corpus = Corpus(made.path("generate"), "train")
    constraints = Constraints(Grammars(tiny), torch.arange(320).numpy())
    pack = Split(corpus, StoredStates(corpus), (4, 64), constraints).read(range(len(corpus))).pack
    choices = pack.allowed.sum(-1)[pack.rule].split(pack.lengths)
    assert set(pack.grammars) == {None, PAIRS}
    for own, mask, text in zip(choices, pack.mask.split(pack.lengths), pack.grammars, strict=True):
        assert set(own[mask].tolist()) == {320} or own[mask].tolist() == [26, 1, 10, 1] * 4 + [1]
        assert (320 in own[mask]) == (text is None)


def test_a_mask_after_a_rollback_is_not_that_of_the_other_branch(runner, template):
    def numbers(*names):
        own = {name: {"type": "integer"} for name in names}
        return {
            "type": "object",
            "properties": own,
            "required": names,
            "additionalProperties": False,
        }

    schema = json.dumps({"anyOf": [numbers("a", "c"), numbers("b")]})
    first, second = (template.tokenizer.encode(text) for text in ('{"a":1', '{"b":1'))
    grammars = Grammars(runner.target)
    state = grammars.start(schema)
    other = state.allowed(first).tolist()
    assert (
        state.allowed(second).tolist() == grammars.start(schema).allowed(second).tolist() != other
    )


def test_a_refused_schema_is_offered_lenient_mode_with_what_that_ignores():
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    reason = grammar_error(json.dumps(schema))
    assert '"x-guidance": {"lenient": true}' in reason
    assert "uniqueItems" in reason.partition("unenforced")[2]
    assert grammar_error(json.dumps(schema | {"x-guidance": {"lenient": True}})) is None
    assert "lenient" not in grammar_error(json.dumps({"type": "string", "pattern": "^(?!a)["}))
