"""Each release's drafts still open, and programs written against it still run.

`record.py` wrote a folder for each, with that release's code.
"""

import json
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest
import released

import specflow

FIRST, LATEST = map(released.recorded, released.RELEASES)


@pytest.mark.parametrize("choices", LATEST["config_keys"])
def test_no_config_key_is_gone(choices):
    keys, _ = released.config_keys(*choices.split())
    assert {*FIRST["config_keys"][choices], *LATEST["config_keys"][choices]} <= set(keys)


def test_no_option_of_a_config_group_is_gone():
    printed = subprocess.check_output([sys.executable, "-m", "specflow", "--help"], text=True)
    groups = dict(
        line.split(": ", 1)
        for line in printed.splitlines()[::-1]
        if line[:1].isalpha() and ": " in line
    )
    for option in FIRST["options"] + LATEST["options"]:
        group, name = option.split("/")
        assert name in groups[group].split(", "), option


def test_every_target_name_is_still_a_class():
    names = FIRST["targets"] + LATEST["targets"]
    assert [name for name in names if not isinstance(resolve_name(name), type)] == []


# Methods that were recorded, that no user doc or example showed, and that are gone.
UNDOCUMENTED = {"Algorithm.speculators_config", "Algorithm.vllm_config"}


def test_every_public_call_is_still_accepted():
    # In a new process, as they were recorded: pydantic changes a class's signature on first use.
    code = "import json, released; print(json.dumps(released.public_signatures()))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent)
    signatures = json.loads(printed.splitlines()[-1])
    signatures["load"][2][2] = "3"  # num_draft_tokens, which is now the draft's own length
    for name, old in FIRST["signatures"].items():
        if name in UNDOCUMENTED:
            continue
        new = signatures[name]
        positional = [parameter for parameter in old if parameter[1] == "POSITIONAL_OR_KEYWORD"]
        assert new[: len(positional)] == positional, name
        assert [parameter for parameter in old if parameter not in new] == [], name
        added = [parameter for parameter in new if parameter not in old]
        assert [parameter for parameter in added if parameter[2] is None] == [], name


@pytest.mark.parametrize(
    ("release", "name"),
    [(one, name) for one in released.RELEASES for name in released.recorded(one)["completions"]],
)
def test_a_draft_decodes_as_it_did(release, name):
    draft = released.FOLDER / release / "drafts" / name
    target = draft if name == "mtp-stitched" else "builtin:tiny"
    speculator = specflow.load(target, draft, num_draft_tokens=3, device="cpu")
    completion = speculator.generate(released.PROMPT, max_new_tokens=200)
    expected = released.recorded(release)["completions"][name]
    assert completion.text == expected["text"]
    assert 1 < completion.acceptance_length == expected["acceptance_length"]
