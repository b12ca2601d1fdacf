"""Gets a target's hidden states from vLLM, through its `extract_hidden_states` method.

vLLM treats the states as a KV cache, and `workers/specflow_connector.py` saves each request's.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from specflow.base.errors import StageCrash
from specflow.base.files import free_bytes
from specflow.engines.engine import EngineLoad
from specflow.engines.vllm import client
from specflow.engines.vllm.versions import installed_version
from specflow.target.config import Target

if TYPE_CHECKING:
    from specflow.states.files import StoredTensors

_SHARED_MEMORY = Path("/dev/shm")
_MIN_FREE_BYTES = 4 << 30  # below this, the files go to the usual temporary folder


@contextmanager
def start(
    target: Target, load: EngineLoad, layers: Sequence[int], storage: str
) -> Iterator[client.WorkerClient]:
    """Start vLLM so that it saves the inputs of `layers`, and the last state, as `storage` says.

    It hands them over as files, which stay in shared memory until they are read, if there is room.
    """
    has_room = _SHARED_MEMORY.is_dir() and free_bytes(_SHARED_MEMORY) > _MIN_FREE_BYTES
    parent = _SHARED_MEMORY if has_room else None
    with tempfile.TemporaryDirectory(prefix="specflow-", dir=parent) as folder:
        last = target.shape().layers  # the id past the end is the last state
        ids = sorted({*layers, last})
        arguments = {
            "enable_prefix_caching": False,  # a cached prefix has no states
            "speculative_config": {
                "method": "extract_hidden_states",
                "num_speculative_tokens": 1,
                "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": ids}},
            },
            "kv_transfer_config": {
                "kv_connector": "StatesConnector",
                "kv_connector_module_path": "specflow_connector",  # it lies beside the worker
                "kv_role": "kv_producer",
                "kv_connector_extra_config": {
                    "shared_storage_path": folder,
                    "use_synchronization_lock": False,
                    "storage": storage,
                    "repeat_last": last in layers,  # vLLM gives each id once
                },
            },
        }
        # The worker steps the engine itself, to know when the files are written.
        env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "SPECFLOW_SCRATCH": folder}
        # The connector imports specflow, which may be a checkout that was never installed.
        paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        with client.start(target, load, arguments, env=env) as worker:
            yield worker


def states(
    engine: client.WorkerClient, sequences: Sequence[Sequence[int]]
) -> Iterator["StoredTensors"]:
    """Yield each sequence's states in order. vLLM works on later ones while the caller has each."""
    from specflow.states.files import load_stored

    files = engine.call("states", sequences=[list(tokens) for tokens in sequences])
    for tokens, name in zip(sequences, files, strict=True):
        stored = load_stored(Path(name))
        Path(name).unlink()  # its pages last as long as the tensors that map them
        if stored.pop("token_ids").tolist() != list(tokens):
            raise StageCrash(f"vLLM {installed_version()} gave the states of other tokens.")
        yield stored
