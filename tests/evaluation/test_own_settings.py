"""Each request keeps its own template options and sampling, from the log to the gate."""

import json
import shlex
from dataclasses import replace
from urllib.request import Request, urlopen

import pytest

from specflow.chat.messages import Chat, ChatRejected
from specflow.chat.rendering import reply_message
from specflow.chat.sampling import GREEDY, Sampling, SamplingSettings
from specflow.chat.template import ChatTemplate
from specflow.data.split import read_split
from specflow.states.files import load_samples
from tests.data.templates import REAL, supervised, target_with
from tests.support import VllmServer, in_process, read_lines, serve_locally, write_lines

THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}{{ '\\n' }}</think>\n\n{% endif %}{% endif %}"
)
# Like Magistral's, it takes reasoning only as a part of the content.
THINKING_PARTS = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'thinking' %}[THINK]{{ part.thinking }}[/THINK]"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>{% endif %}{% endfor %}"
)
QUESTION = {"role": "user", "content": "Why?"}
REASONED = [QUESTION, reply_message("Because.", "Hmm.")]
SAMPLINGS = [{}, {"temperature": 0}, {"temperature": 0.8, "top_p": 0.9}]


@pytest.fixture(scope="module")
def thinker(tiny, tmp_path_factory):
    return target_with(tiny, tmp_path_factory.mktemp("thinker"), THINKING)


def is_thinking(template, **options):
    chat = Chat([QUESTION], template_options=options)
    return template.decode(template.for_chat(chat).prompt(chat.messages)).endswith("<think>\n")


def test_the_users_options_beat_a_rows_and_defaults_do_not(thinker):
    template = ChatTemplate(thinker)
    assert is_thinking(template) and not is_thinking(template, enable_thinking=False)
    off = thinker.model_copy(update={"template_options": {"enable_thinking": False}})
    assert not is_thinking(ChatTemplate(off), enable_thinking=True)
    template = ChatTemplate(off.model_copy(update={"default_options": ["enable_thinking"]}))
    assert not is_thinking(template) and is_thinking(template, enable_thinking=True)


def test_masks_follow_each_chats_options(thinker):
    template, chat = ChatTemplate(thinker), Chat(REASONED)
    assert supervised(template, chat) == ["Hmm.\n</think>\n\nBecause.<|im_end|>"]
    chat = replace(chat, template_options={"enable_thinking": False})
    assert supervised(template, chat) == ["Because.<|im_end|>"]


def test_probes_are_kept_for_a_bounded_number_of_options(thinker):
    template = ChatTemplate(thinker)
    chats = [Chat([QUESTION], template_options={"enable_thinking": n}) for n in range(100)]
    variants = [template.for_chat(chat) for chat in chats]
    assert template.for_chat(chats[-1]) is variants[-1]
    assert template.for_chat(chats[0]) is not variants[0]
    assert template.for_chat(Chat([QUESTION], template_options={"unread": 1})) is template
    with pytest.raises(ChatRejected, match="chat_template, which a row cannot set"):
        template.check(Chat([QUESTION], template_options={"chat_template": "{{ 1 }}"}))


def test_reasoning_is_a_content_part_where_the_template_takes_only_that(tiny, tmp_path):
    template = ChatTemplate(target_with(tiny, tmp_path, THINKING_PARTS))
    (reply,) = supervised(template, Chat(REASONED))
    assert reply == "[THINK]Hmm.[/THINK]Because.<|im_end|>"
    assert template.read_reply(template.encode(reply), [QUESTION], None) == (REASONED[1], True)


@pytest.mark.parametrize("name", REAL)
def test_real_templates_show_reasoning_where_they_have_a_place(tiny, tmp_path, shared_data, name):
    text = (shared_data / "templates" / f"{name}.jinja").read_text()
    template = ChatTemplate(target_with(tiny, tmp_path, text, REAL[name][0]))
    (reply,) = supervised(template, Chat(REASONED))
    assert ("Hmm." in reply) == any(model in name for model in ("Qwen3", "R1", "gpt-oss"))
    assert "Because." in reply and "'type'" not in reply


def test_each_value_that_the_user_sets_beats_the_rows():
    chat = Chat([QUESTION], sampling={"temperature": 1, "top_k": -1, "top_p": 0.9})
    assert SamplingSettings().sampling(Chat([QUESTION])) == GREEDY
    assert SamplingSettings().sampling(chat) == Sampling(1.0, 0, 0.9)
    assert SamplingSettings(temperature=0, top_k=5).sampling(chat) == Sampling(0.0, 5, 0.9)


@pytest.mark.parametrize(
    ("sampling", "refused"),
    [
        ({"repetition_penalty": 1.0, "frequency_penalty": 0, "logit_bias": {}, "min_p": 0}, None),
        ({"min_p": 0.1}, None),
        ({"min_p": 0.1, "temperature": 1}, "min_p"),
        ({"presence_penalty": 1.5}, "presence_penalty"),
        ({"logit_bias": {"7": -100}}, "logit_bias"),
    ],
)
def test_sampling_that_is_not_implemented_is_named(sampling, refused):
    chat = Chat([QUESTION], sampling=sampling)
    error = SamplingSettings().sampling_error(chat)
    assert refused in error if refused else error is None
    assert SamplingSettings(temperature=0.5).sampling_error(chat) is None


def mixed_log(count):
    """Requests with each pair of thinking on or off, and of the `SAMPLINGS`."""
    return [
        {
            "model": "tiny",
            "messages": [{"role": "user", "content": f"What is {n} times {n * 7 % 13}?"}],
            "chat_template_kwargs": {"enable_thinking": n % 2 == 0},
            **SAMPLINGS[n % 3],
        }
        for n in range(count)
    ]


def runner(folder, target, rows, *common):
    log = write_lines(folder / "requests.jsonl", rows)
    common = ["+experiment=debug", f"target.path={target.path}", f"data.path={log}", *common]
    return lambda *overrides: in_process(folder, *common, "eval.repeats=1", *overrides)


def replies_by_prompt(run, split="*"):
    replies = {}
    for file in (run.path("generate") / "tokens").glob(f"{split}-*.safetensors"):
        for sample in load_samples(file):
            start = list(sample.mask).index(True)
            replies[tuple(sample.tokens[:start])] = sample.tokens[start:]
    return replies


def assert_predicted_within_interval(run):
    trained, measured = run.metrics("train"), run.metrics("evaluate")
    held_out = list(read_split(run.path("prepare"), "held_out"))
    sampled = sum(bool(chat.sampling.get("temperature")) for chat in held_out)
    assert 0 < sampled == measured["sampled_prompts"] < measured["prompts"] == len(held_out)
    assert measured["temperature"] is None and measured["identical_outputs"] > 0.9
    low, high = measured["acceptance_interval"]
    assert measured["comparable"] and 1 < low <= measured["predicted_acceptance_length"] <= high
    # Training's figure is for other sampled replies, so it has an interval of its own.
    assert trained["acceptance_interval"][0] <= high and low <= trained["acceptance_interval"][1]


@pytest.mark.pipeline
def test_a_mixed_log_is_trained_measured_and_gated_as_it_was_served(thinker, tmp_path):
    rows, template = mixed_log(60), ChatTemplate(thinker)
    run = runner(tmp_path, thinker, rows, "generate.max_new_tokens=16", "eval.concurrency=12")
    mixed = run().ok()
    assert_predicted_within_interval(mixed)

    def prompt_of(messages, options):
        arguments = {"add_generation_prompt": True, "return_dict": False, **options}
        return tuple(template.tokenizer.apply_chat_template(messages, **arguments))

    prompts = [prompt_of(row["messages"], row["chat_template_kwargs"]) for row in rows]
    assert replies_by_prompt(mixed).keys() == set(prompts)

    # Only the sampled rows' replies change once the user asks for greedy ones.
    greedy = run("generate.temperature=0", "until=generate").ok()
    own, forced = replies_by_prompt(mixed, "train"), replies_by_prompt(greedy, "train")
    changed = {prompts.index(prompt) % 3 for prompt in own if own[prompt] != forced[prompt]}
    assert changed == {2}

    # Training's sampled replies say nothing about these greedy ones, so they are predicted anew.
    measured = run("eval.temperature=0").ok()
    metrics = measured.metrics("evaluate")
    assert metrics["temperature"] == 0 and "sampled_prompts" not in metrics
    assert metrics["comparable"]
    assert metrics["acceptance_length"] == pytest.approx(metrics["predicted_acceptance_length"])
    outputs = read_lines(measured.path("evaluate") / "outputs.jsonl")
    held_out = read_split(mixed.path("prepare"), "held_out")
    for chat, output in zip(held_out, outputs, strict=True):
        assert output["prompt_tokens"] == len(prompt_of(chat.messages, chat.template_options))

    draft = mixed.path("convert") / "speculators"
    for by in ("engine", "prediction"):
        gate = run(
            "pipeline=gate", f"draft.path={draft}", f"gate.baseline={draft}", f"gate.by={by}"
        )
        for name in ("sampled_prompts", "acceptance_length"):
            assert gate.ok().metrics("gate")[name] == pytest.approx(mixed.metrics("evaluate")[name])


@pytest.mark.pipeline
def test_penalties_stop_the_run_or_are_counted(thinker, tmp_path):
    rows = [row | {"presence_penalty": n % 2} for n, row in enumerate(mixed_log(16))]
    run = runner(tmp_path, thinker, rows, "generate.max_new_tokens=2", "until=generate")
    run().refused("8 of 16 rows", "presence_penalty", "set generate.temperature")
    assert run("data.max_skipped=0.6").ok().metrics("generate")["skipped_rows"] == 8
    assert run("generate.temperature=0").ok().metrics("generate")["skipped_rows"] == 0


@pytest.mark.full
def test_vllm_serves_a_mixed_log_as_predicted(thinker, tmp_path):
    rows = mixed_log(300)
    run = runner(tmp_path, thinker, rows, "data.held_out=60", "eval.concurrency=16")
    measured = run("engine=vllm").ok()
    assert_predicted_within_interval(measured)

    command = serve_locally(shlex.split(measured.metrics("evaluate")["serve_command"]))
    with VllmServer(command, tmp_path / "server.log") as server:

        def prompt_of(row):
            body = row | {"model": thinker.path, "max_tokens": 1, "return_token_ids": True}
            url, headers = f"{server.url}/v1/chat/completions", {"Content-Type": "application/json"}
            with urlopen(Request(url, json.dumps(body).encode(), headers), timeout=60) as response:
                return tuple(json.load(response)["prompt_token_ids"])

        assert set(map(prompt_of, rows)) == replies_by_prompt(measured).keys()
        served = run(f"eval.url={server.url}", "eval.max_new_tokens=24").ok().metrics("evaluate")

    trained, offline = measured.metrics("train"), measured.metrics("evaluate")
    for label, metrics in (("train", trained), ("evaluate", offline), ("server", served)):
        print(label, metrics["acceptance_length"], metrics["acceptance_interval"])
    print("predicted", offline["predicted_acceptance_length"], offline["sampled_prompts"])
    assert served["sampled_prompts"] == offline["sampled_prompts"]
    low, high = offline["acceptance_interval"]
    # The server drafts in the way that is predicted to accept more.
    predicted = offline["predicted_by_draft_sample_method"][offline["served_draft_sample_method"]]
    assert served["acceptance_length"] == pytest.approx(predicted, abs=(high - low) / 2)
