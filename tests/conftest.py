import gc
import os
import sys
import tempfile
from pathlib import Path

# Before any library reads them: no telemetry, no hub, and nothing of the user's touched.
_HOME = tempfile.TemporaryDirectory(prefix="specflow-tests-", ignore_cleanup_errors=True)
os.environ.update(
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    OPENVINO_TELEMETRY_OPTOUT="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    XDG_CACHE_HOME=_HOME.name,
    XDG_DATA_HOME=_HOME.name,
    COLUMNS="200",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
)
if os.environ.get("SPECFLOW_TEST_DEVICE") != "cuda":  # which `make test-gpu` sets
    os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, and the models are tiny
    # SpecForge and speculators would compile their layers.
    os.environ["TORCHDYNAMO_DISABLE"] = "0" if os.environ.get("SPECFLOW_TEST_COMPILE") else "1"

# vLLM's current release, which `make test` lays over the older CPU build. See vllm_on_cpu/.
CURRENT_VLLM = Path(os.environ.get("SPECFLOW_TEST_VLLM", Path(sys.prefix) / "current-vllm"))
_PATH_WITHOUT_IT = os.environ.get("PYTHONPATH", "").replace(str(CURRENT_VLLM), "")
if CURRENT_VLLM.is_dir():
    sys.path.insert(0, str(CURRENT_VLLM))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(CURRENT_VLLM), _PATH_WITHOUT_IT]))
    # A cold cache has vLLM inspect each architecture in a process of its own.
    os.environ["VLLM_CACHE_ROOT"] = str(CURRENT_VLLM / "cache")

import pytest  # noqa: E402

pytest.register_assert_rewrite("tests.support")

from hypothesis import settings  # noqa: E402

from tests.support import ROOT, cli, in_process  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


PIPELINE_FOLDERS = {"cli", "compat", "e2e", "gpu", "rehearsal"}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "debug_run" in item.fixturenames or item.path.parent.name in PIPELINE_FOLDERS:
            item.add_marker(pytest.mark.pipeline)


@pytest.fixture(scope="session")
def shared_data():
    path = Path(os.environ.get("SPECFLOW_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not path.is_dir():
        pytest.skip(f"no public test data at {path}; set SPECFLOW_TEST_DATA")
    return path


@pytest.fixture(scope="session")
def debug_run(tmp_path_factory):
    """The debug experiment as a user runs it. Tests may add to its store, and change nothing."""
    return cli(tmp_path_factory.mktemp("debug"), "+experiment=debug").ok()


@pytest.fixture
def store(debug_run, tmp_path):
    """A store of the test's own, which holds the debug experiment's prompts and states."""
    import shutil

    for kind in ("prepare", "generate", "replies"):
        shutil.copytree(debug_run.store / kind, tmp_path / "store" / kind)
    return tmp_path / "store"


@pytest.fixture
def run(store, tmp_path):
    """Run the debug experiment on that store, with overrides, without child processes."""
    return lambda *overrides: in_process(
        tmp_path, "+experiment=debug", f"store={store}", *overrides
    )


@pytest.fixture(scope="session")
def tiny():
    from specflow.target.config import Target

    return Target(path="builtin:tiny", device="cpu").resolve()


@pytest.fixture
def vllm_v1(monkeypatch):
    """vLLM 0.32 with its V1 model runner, in the place of the current release."""
    from specflow.engines.vllm.versions import installed_version, is_cpu_build

    if not is_cpu_build():
        pytest.skip("only a machine without CUDA has the older vLLM")
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path != str(CURRENT_VLLM)])
    monkeypatch.setenv("PYTHONPATH", _PATH_WITHOUT_IT.strip(os.pathsep))
    monkeypatch.delenv("VLLM_CACHE_ROOT", raising=False)
    assert installed_version().startswith("0.32.")


@pytest.hookimpl(trylast=True)
def pytest_collection_finish():
    """Spare every later garbage collection the million objects that the imports have made."""
    gc.freeze()
