"""A secret on its way in, by each route that a command has, leaves nothing on disk."""

import os
import sys
from unittest import mock

import pytest

from specflow.cli import BeforeSaving, main

SECRET = "q7Zr2LmX9vTb41KpWc8d"
FILES = {
    "conf/extra/plain.yaml": "note: nothing",
    "conf/extra/keys.yaml": f"servers: [{{github-token: {SECRET}}}]",
    "conf/experiment/swept.yaml": "# @package _global_\n"
    "hydra: {sweeper: {params: {+extra: 'plain,keys'}}}",
    "conf/experiment/exported.yaml": "# @package _global_\n"
    f"hydra: {{job: {{env_set: {{HF_TOKEN: {SECRET}}}}}}}",
    "own.yaml": "extends: train\nstages:\n  prepare:\n    settings:\n"
    f"      target: {{path: 'builtin:tiny', vllm_args: {{api-key: {SECRET}}}}}",
}


@pytest.fixture
def specflow(tmp_path, monkeypatch, capsys):
    """Run a dry run's command line in an empty folder. Returns its status and what it printed."""
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(BeforeSaving, "sweep_folder", None)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*arguments, **variables):
        common = ["target=tiny", "engine=torch", "until=prepare", "dry_run=true"]
        monkeypatch.setattr(sys, "argv", ["specflow", "--config-dir=../conf", *arguments, *common])
        with mock.patch.dict(os.environ, variables), pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, f"{ended.value.code} {''.join(capsys.readouterr())}"

    return call


@pytest.mark.parametrize(
    "arguments",
    [
        [f"+target.vllm_args.api-key={SECRET}"],
        [f"+extra.args=[--api-key,{SECRET}]"],
        [f"+extra.url='http://127.0.0.1:1/v1?key={SECRET}'", "++extra.url=overwritten"],
        [f"generate.server.api_key_env={SECRET}"],
        ["+extra.note=with-${oc.env:DB_PASSWORD}"],
        ["+extra.api-key=${oc.env:PLAIN}"],
        pytest.param(["+extra.url=${oc.env:ADDRESS}"], marks=pytest.mark.full),
        pytest.param(["hydra.job.env_copy=[DB_PASSWORD]"], marks=pytest.mark.full),
        pytest.param(["+extra=keys"], marks=pytest.mark.full),
        pytest.param(["+experiment=exported"], marks=pytest.mark.full),
        ["pipeline=../own.yaml"],
        ["-m", f"+extra.server={{api_key_env:A}},{{api_key_env:{SECRET}}}"],
        ["-m", "+extra=glob(*)"],
        pytest.param(["-m", "+experiment=swept"], marks=pytest.mark.full),
    ],
    ids=" ".join,
)
def test_a_secret_is_refused_before_anything_saves_it(specflow, tmp_path, arguments):
    variables = {"PLAIN": SECRET, "ADDRESS": f"http://{SECRET}@127.0.0.1:1"}
    if "DB_PASSWORD" in arguments[0]:
        variables["DB_PASSWORD"] = SECRET
    status, output = specflow(*arguments, **variables)
    assert status != 0 and "holds a secret" in output and SECRET not in output
    saved = [file for file in (tmp_path / "work").rglob("*") if file.is_file()]
    assert [file for file in saved if SECRET.encode() in file.read_bytes()] == []


def test_unrelated_variables_and_ordinary_settings_raise_no_alarm(specflow):
    arguments = ["-m", "+extra=plain", "+extra.eos_token='<|im_end|>'"]
    arguments.append("generate.grammar={type:object,properties:{password:{type:string}}}")
    arguments.append("generate.server.api_key_env='FIRST_KEY','SECOND_KEY'")
    status, output = specflow(*arguments, POSTGRES_PASSWORD="specflow", APP_SECRET="outputs/store")
    assert status == 0, output
