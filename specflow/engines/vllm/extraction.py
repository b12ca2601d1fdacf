"""Gets a target's hidden states from vLLM, through its `extract_hidden_states` method.

vLLM treats the states as a KV cache, and `workers/specflow_connector.py` saves each request's.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from specflow.base.decode_requests import TargetInput
from specflow.base.errors import StageCrash, UserError
from specflow.base.files import free_bytes
from specflow.base.images import probe_image
from specflow.chat.template import ChatTemplate
from specflow.engines.engine import EngineLoad
from specflow.engines.vllm import client
from specflow.engines.vllm.serve import with_vllm_args
from specflow.engines.vllm.versions import installed_version
from specflow.target.config import Target

if TYPE_CHECKING:
    from specflow.states.files import StoredTensors

PROBE_REQUEST = "probe"  # the id of the request on which the teacher is verified
_PROBED_LOG_PROBS = 64  # for each position; a whole vocabulary's take vLLM long to hand over
_SHARED_MEMORY = Path("/dev/shm")
_MIN_FREE_BYTES = 4 << 30  # below this, the files go to the usual temporary folder


@contextmanager
def start(
    target: Target, load: EngineLoad, layers: Sequence[int], storage: str, timeout: float
) -> Iterator[client.WorkerClient]:
    """Start vLLM so that it saves the inputs of `layers`, and the last state, as `storage` says.

    It hands them over as files, which stay in shared memory until they are read, if they fit.
    Raises `UserError` unless the last state gives back the target's own logits.
    """
    from specflow.target.verification import probe_tokens

    has_space = _SHARED_MEMORY.is_dir() and free_bytes(_SHARED_MEMORY) > _MIN_FREE_BYTES
    parent = _SHARED_MEMORY if has_space else None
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
        env["PYTORCH_CUDA_ALLOC_CONF"] = ""  # vLLM refuses expandable_segments beside a connector
        # The connector imports specflow, which may be a checkout that was never installed.
        paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        # The probe needs these, whatever `target.vllm_args` says.
        for_probe = {"max_logprobs": _PROBED_LOG_PROBS, "logprobs_mode": "raw_logprobs"}
        with client.start(
            with_vllm_args(target, for_probe), load, arguments, timeout, env
        ) as worker:
            verify_teacher(worker, target, TargetInput(probe_tokens(target)))
            if load.images:
                verify_teacher(worker, target, _image_probe(target))
            yield worker


def _image_probe(target: Target) -> TargetInput:
    template, image = ChatTemplate(target), {"offset": 0, "url": probe_image()}
    messages = [{"role": "user", "content": "What does this picture show?", "images": [image]}]
    tokens = template.prompt(messages)
    return TargetInput(tokens, template.images(tokens, messages))


def verify_teacher(engine: client.WorkerClient, target: Target, probe: TargetInput) -> None:
    """Raise `UserError` unless the logits that training rebuilds are those that vLLM computes."""
    import torch

    from specflow.target.head import load_head
    from specflow.target.verification import mismatch

    ((name, rows),) = engine.call(
        "probe", prompt=probe, count=_PROBED_LOG_PROBS, request_id=PROBE_REQUEST
    )
    last_state = _take_states(Path(name), probe.tokens)["states"][:-1, -1]  # [T - 1, H]
    next_tokens = torch.tensor([[token for token, _ in row] for row in rows])  # [T - 1, count]
    log_probs = torch.tensor([[log_prob for _, log_prob in row] for row in rows])
    with torch.no_grad():
        logits = load_head(target).logits(last_state).float()
    # The tokens that vLLM leaves out count through the normaliser, which is one more column.
    # Adding it also gives the log-probabilities the size at which vLLM rounded them, as logits.
    normaliser = logits.logsumexp(-1, keepdim=True).nan_to_num()
    rebuilt = torch.cat([logits.gather(1, next_tokens), normaliser], dim=1)
    reference = torch.cat([log_probs + normaliser, normaliser], dim=1)
    if difference := mismatch(rebuilt, reference, last_state.dtype):
        raise UserError(
            f"The last hidden state that vLLM {installed_version()} gives of {target.path} does "
            f"not reproduce vLLM's own predictions: {difference}. A draft would learn from a "
            "wrong teacher. Check target.vllm_args, or use generate.backend=transformers."
        )


def states(
    engine: client.WorkerClient, sequences: Sequence[TargetInput]
) -> Iterator["StoredTensors"]:
    """Yield each sequence's states in order. vLLM works on later ones while the caller has each."""
    files = engine.call("states", sequences=sequences)
    for (tokens, _), name in zip(sequences, files, strict=True):
        yield _take_states(Path(name), tokens)


def _take_states(path: Path, tokens: Sequence[int]) -> "StoredTensors":
    """Read the file that the connector wrote for `tokens`, and delete it."""
    from specflow.states.files import load_stored

    stored = load_stored(path)
    path.unlink()  # its pages last as long as the tensors that map them
    if stored.pop("token_ids").tolist() != list(tokens):
        raise StageCrash(f"vLLM {installed_version()} gave the states of other tokens.")
    return stored
