"""Installed copies. Dependencies come from this environment, so that no index is needed."""

import subprocess
import sys

import pytest

from tests.support import ROOT, STAGES, cli

PIP = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.mark.full
def test_debug_runs_outside_the_checkout(tmp_path):
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, wheel], check=True)
    program = [site / "bin" / "specflow"]
    run = cli(tmp_path, "+experiment=debug", program=program, env={"PYTHONPATH": str(site)}).ok()
    assert run.ran == STAGES
    assert str(site / "specflow" / "conf") in (run.folder / ".hydra" / "hydra.yaml").read_text()
