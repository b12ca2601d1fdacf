import json

import pytest

from specflow.base.errors import UserError
from specflow.base.secrets import known_secrets, refuse_secrets

RANDOM = "q7Zr2LmX9vTb41KpWc8d"


@pytest.mark.parametrize(
    "name",
    [
        "api-key",
        "API_KEY",
        "apiKey",
        "--api-key",
        "x-api-key",
        "api_keys",
        "api_key_2",
        "hf-token",
        "HF_TOKEN",
        "hfToken",
        "token",
        "github_token",
        "db.password",
        "aws_secret_access_key",
        "client-secret",
        "Authorization",
    ],
)
def test_a_secret_is_known_by_its_name_in_any_spelling(name):
    for value in ("abc", 1234, ["abc"], {"first": "abc"}):
        with pytest.raises(UserError, match="holds a secret"):
            refuse_secrets({"extra": {"servers": [{name: value}]}})
    refuse_secrets({"extra": {name: None}, "other": {name: True}})


@pytest.mark.parametrize(
    "settings",
    [
        {"telegram_token": RANDOM},
        {"mistral_key": RANDOM},
        {"args": ["--port", 1, "--api-key", RANDOM]},
        {"args": [f"--api-key={RANDOM}"]},
        {"args": f"--port 1 --hf_token {RANDOM}"},
        {"args": f"[--api-key,{RANDOM}]"},
        {"args": f"{{server:{{api_key:{RANDOM}}}}}"},
        {"json": f'{{"password": "{RANDOM}"}}'},
        {"headers": [f"X-Api-Key: {RANDOM}"]},
        {"header": f"Bearer {RANDOM}"},
        {"url": f"https://example.invalid/v1?key={RANDOM}"},
        {"url": f"https://example.invalid/v1?a=1&access_token={RANDOM}"},
        {"url": f"https://example.invalid/rows.jsonl?X-Amz-Signature={RANDOM}"},
        {"url": f"https://{RANDOM}@example.invalid/v1"},
        {"url": f"postgres://me:a/{RANDOM}@example.invalid/db"},
        {"notes": [["see", f"sk-proj-{RANDOM}"]]},
        {"note": f"my_ghp_{RANDOM * 2}"},
        {f"hf_{RANDOM * 2}": 1},
        {"api_key_env": RANDOM},
        {"api_key_env": RANDOM.upper()},
        {"api_key_env": "token-abc123"},
        {"api_key_env": f"MY_KEY,{RANDOM}"},
        {"note": "${oc.env:DB_PASSWORD}"},
        {"note": "a-${oc.env:'github_token',none}"},
    ],
    ids=str,
)
def test_a_secret_is_refused_wherever_it_stands_and_is_never_quoted(settings):
    with pytest.raises(UserError, match="holds a secret") as refusal:
        refuse_secrets({"extra": settings})
    assert RANDOM.lower() not in str(refusal.value).lower()


@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": 128, "mask_token_id": 151669, "tokens": ["a"], "num_draft_tokens": 3},
        {"eos_token": "<|endoftext|>", "pad_token": "end_of_sequence", "think_token": "<thinking>"},
        {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer_mode": "mistral"},
        {"seconds_per_token": 0.000123456789012, "sort_key": "conversation_id", "key": "text"},
        {"api_key_env": "K8S_LLAMA3_70B_KEY", "api_key_file": "key.txt", "token_path": "a/b"},
        {"api_key_env": "FIRST_KEY,SECOND_KEY", "cache_key": "0a257c57ac9916b9aec9"},
        {"revision": "0a257c57ac9916b9aec90a257c57ac9916b9aec9", "path": "sk-SK-chats-2024-final"},
        {"url": "http://127.0.0.1:8000/v1?format=json", "path": "hf://datasets/org/name@main"},
        {"url": "http://127.0.0.1:8000/org/name@main", "remote": "ssh://git@example.invalid/a"},
        {"system": "Keep the password secret. Token: a piece of a word. Be the bearer of news."},
        {"args": ["--hf-token", "--max-num-batched-tokens", 8192, "--tokenizer", "org/name"]},
        {"setup": ["export HF_TOKEN=$(cat token.txt)"], "path": "${oc.env:HOME}/${oc.env:PWD}"},
    ],
    ids=str,
)
def test_ordinary_settings_pass(settings):
    refuse_secrets({"extra": settings})


@pytest.mark.parametrize("name", ["password", "token", "secret", "cookies"])
def test_a_schemas_property_is_no_secret(name):
    schema = {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}
    tools = [{"type": "function", "function": {"name": "log_in", "parameters": schema}}]
    flat_tools = [{"name": "log_in", "parameters": {name: {"type": "str"}}}]
    for grammar in (schema, json.dumps(schema), schema | {"examples": [{name: "abc"}]}):
        refuse_secrets({"generate": {"grammar": grammar}, "eval": {"grammar": grammar}})
    for value in (tools, flat_tools, json.dumps(tools), schema):
        refuse_secrets({"target": {"template_options": {"x": value}}, "extra": {"tools": value}})
    refuse_secrets({f"eval.grammar.properties.{name}.type": "string"})  # as overrides are typed
    refuse_secrets({"generate": f"{{grammar:{{properties:{{{name}:{{type:string}}}}}}}}"})


@pytest.mark.parametrize(
    "settings",
    [
        {"generate.grammar": {"properties": {"password": {"const": f"hf_{RANDOM * 2}"}}}},
        {"generate.grammar": {"const": "${oc.env:DB_PASSWORD}"}},
        {"target.template_options": {"password": "abc"}},
        {"extra.tools": [{"server": {"api_key": "abc"}}]},
        {"extra.kafka": {"properties": {"sasl": {"password": "abc"}}}},
    ],
    ids=str,
)
def test_a_schema_hides_no_secret(settings):
    with pytest.raises(UserError, match="holds a secret"):
        refuse_secrets(settings)


@pytest.mark.parametrize("value", ["specflow", "speculators", "outputs/store", "llama3_eagle3"])
def test_another_programs_weak_password_is_neither_refused_nor_blanked(monkeypatch, value):
    monkeypatch.setenv("POSTGRES_PASSWORD", value)
    refuse_secrets({"setting": value})
    assert value not in known_secrets()


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("ci_job_token", RANDOM),
        ("SPECFLOW_API_KEY", "open-sesame"),
        ("SPECFLOW_TOKEN", "open-sesame"),
        ("GATEWAY", "open-sesame"),
    ],
)
def test_a_secret_variables_value_is_found_inside_a_setting(monkeypatch, variable, value):
    settings = {"api_key_env": "GATEWAY", "tags": [f"run-{value}-1"]}
    refuse_secrets(settings)
    monkeypatch.setenv(variable, value)
    with pytest.raises(UserError, match="'tags' holds a secret"):
        refuse_secrets(settings)
