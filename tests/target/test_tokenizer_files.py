"""Tokenizers and chat templates in files that Transformers' tokenizers pass over."""

import json
import shutil
from pathlib import Path

import pytest

from specflow.base.errors import UserError
from specflow.base.hub import Repository
from specflow.target.config import Target
from specflow.target.tokenizer import load_tokenizer, vllm_template_arguments
from tests.target.quantised import edit_config

TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
HELLO = [{"role": "user", "content": "Hello"}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
CHAT = [
    {"role": "system", "content": "Réponds."},
    {"role": "user", "content": "Add 1234  and\n\n5."},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "1239", "tool_call_id": CALL["id"]},
    {"role": "assistant", "content": "It's 1239."},
    {"role": "user", "content": "谢谢"},
]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.path, tmp_path / "target")


@pytest.fixture(scope="module")
def tekken(tmp_path_factory):
    """Mistral's own vocabulary, cut to its first tokens so that it converts quickly."""
    mistral_common = pytest.importorskip("mistral_common")
    source = Path(mistral_common.__file__).parent / "data" / "tekken_240911.json"
    content = json.loads(source.read_text())
    content["vocab"] = content["vocab"][:3000]
    content["config"] |= {"default_vocab_size": 4000, "num_vocab_tokens": 3000}
    path = tmp_path_factory.mktemp("tekken") / "tekken.json"
    path.write_text(json.dumps(content))
    return path


def make_mistral(folder, tekken, alone):
    edit_config(folder, model_type="mistral", architectures=["MistralForCausalLM"])
    shutil.copy(tekken, folder)
    for file in folder.glob("tokenizer*") if alone else []:
        file.unlink()


def tokens(folder, messages=HELLO, **options):
    tokenizer = load_tokenizer(Target(path=str(folder)))
    encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)
    return encoded["input_ids"]


def tokens_in_vllm(folder):
    """The tokens from the tokenizer that vLLM chooses, given the serve command's arguments."""
    get_tokenizer = pytest.importorskip("vllm.tokenizers").get_tokenizer
    arguments = vllm_template_arguments(Repository(str(folder)))
    tokenizer = get_tokenizer(str(folder), tokenizer_mode=arguments.pop("tokenizer_mode", "auto"))
    return tokenizer.apply_chat_template(
        HELLO, add_generation_prompt=True, tokenize=True, return_dict=False, **arguments
    )


def test_a_template_in_a_json_file_is_used(folder):
    edit_config(folder, "tokenizer_config.json", chat_template=None)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    text = load_tokenizer(Target(path=str(folder))).decode(tokens(folder))
    assert text == "<|im_start|>[user]Hello"
    assert vllm_template_arguments(Repository(str(folder))) == {"chat_template": TEMPLATE}


def test_the_tokenizers_template_goes_first_and_vllm_is_told_if_they_differ(folder):
    before, repository = tokens(folder), Repository(str(folder))
    template = repository.read("tokenizer_config.json")["chat_template"]
    assert vllm_template_arguments(repository) == {}
    for saved, arguments in [(template, {}), (TEMPLATE, {"chat_template": template})]:
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": saved}))
        assert tokens(folder) == before
        assert vllm_template_arguments(repository) == arguments


@pytest.mark.parametrize("content", ["{", "[]", '{"template": "x"}'])
def test_a_damaged_template_file_is_refused(folder, content):
    edit_config(folder, "tokenizer_config.json", chat_template=None)
    (folder / "chat_template.json").write_text(content)
    with pytest.raises(UserError, match=r"chat_template\.json"):
        tokens(folder)


def test_tekken_beside_a_tokenizer_with_a_template_changes_nothing(folder, tekken):
    before = tokens(folder)
    make_mistral(folder, tekken, alone=False)
    assert tokens(folder) == before


def test_tekken_alone_gives_the_tokens_of_mistrals_library(folder, tekken):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    make_mistral(folder, tekken, alone=True)
    tools = [{"type": "function", "function": TOOL}]
    request = ChatCompletionRequest.from_openai(CHAT, tools)
    expected = MistralTokenizer.from_file(tekken).encode_chat_completion(request).tokens
    assert tokens(folder, CHAT, tools=tools) == expected


@pytest.mark.full
@pytest.mark.parametrize("files", ["both", "tekken", "tekken and a template", "a JSON template"])
def test_vllm_is_served_the_same_tokens(folder, tekken, files):
    if files == "a JSON template":
        edit_config(folder, "tokenizer_config.json", chat_template=None)
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    else:
        make_mistral(folder, tekken, alone=files != "both")
    if files == "both":  # by which vLLM would choose Mistral's tokenizer
        (folder / "consolidated.safetensors").touch()
    if files == "tekken and a template":
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    assert tokens_in_vllm(folder) == tokens(folder)
