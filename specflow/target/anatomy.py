"""Find the parts of a target, and how it makes logits, by running a copy that has no layers.

The copy is built from the config alone, so this needs no weights and takes a fraction of a second.
Nothing here goes by a family's name.
"""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from specflow.base.errors import UserError, first_line
from specflow.target.config import Target
from specflow.target.families import unsupported_target

_TOKENS = 3  # in each trial pass
_SMALL, _LARGE = 2.0**-20, 2.0**20  # powers of two, so that dividing by them rounds nothing


class _Unsupported(Exception):
    """Its message continues a sentence that starts with the target's name."""


class Anatomy:
    """Where a model keeps its parts, as names for `get_submodule`, and what follows its head."""

    def __init__(self, model: Any, layer_count: int) -> None:
        self.skeleton = model  # it has no weights, and loses its layers here
        names: dict[nn.Module, str] = {module: name for name, module in model.named_modules()}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if not isinstance(embedding, nn.Embedding) or not isinstance(head, nn.Linear):
            raise _Unsupported("has no single embedding and linear head")
        if embedding.weight.shape != head.weight.shape:
            raise _Unsupported("has an embedding and a head of different sizes")
        self.embedding, self.head = names[embedding], names[head]
        self.is_tied = head.weight is embedding.weight  # unless the checkpoint has its own head

        self.decoder = self.embedding.rpartition(".")[0]  # holds the layers and the final norm
        parts = list(model.get_submodule(self.decoder).children())
        lists = [part for part in parts if isinstance(part, nn.ModuleList)]
        stacks = [stack for stack in lists if len(stack) == layer_count]
        if len(stacks) != 1:
            raise _Unsupported(f"is not an embedding followed by one stack of {layer_count} layers")
        (layers,) = stacks
        self.layers = names[layers]

        calls: list[tuple[nn.Module, Tensor]] = []  # each norm that is called, with its output
        for part in parts:
            if "Norm" in type(part).__name__:
                part.register_forward_hook(lambda norm, _, output: calls.append((norm, output)))
        del layers[1:]
        _fill_with_stand_ins(model)
        if _input_shape(model, layers[0]) != (1, _TOKENS, head.in_features):
            raise _Unsupported("passes something other than one state per token between its layers")
        norms_before_layers = len(calls)

        del layers[0]
        calls.clear()
        head_input, logit_scale, softcap = _measure_after_head(model, head)
        if len(calls) == norms_before_layers:
            raise _Unsupported("has no final norm")
        norm, normed = calls[-1]
        state_scale = float(head_input.norm() / normed.norm())
        if not head_input.allclose(normed * state_scale, atol=1e-5):
            raise _Unsupported("has more layers between its final norm and its head")
        self.norm = names[norm]
        self.logit_scale = _rounded(logit_scale * state_scale)  # multiplies the head's output
        self.softcap = softcap  # tanh then squeezes the logits to within this bound


def auto_class(config: Any) -> Any:
    """The Transformers class that loads a model with this config."""
    import transformers as hf

    is_vision_only = type(config) not in hf.MODEL_FOR_CAUSAL_LM_MAPPING and (
        type(config) in hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    return hf.AutoModelForImageTextToText if is_vision_only else hf.AutoModelForCausalLM


def examine(target: Target) -> Anatomy:
    """Return the target's anatomy. Raises `UserError` if no draft can be trained on its states."""
    config = target.full_config()
    try:
        # Building a model must not move the random state of whoever is training.
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            with torch.device("meta"):
                model = auto_class(config).from_config(
                    config, dtype=torch.float32, trust_remote_code=target.trust_remote_code
                )
            return Anatomy(model.eval(), target.shape().layers)
    except _Unsupported as error:
        reason = str(error)
    except UserError:
        raise
    except Exception as error:  # a model's own code may raise anything
        reason = (
            f"does not run on text as a stack of layers, a norm and a head ({first_line(error)})"
        )
    raise unsupported_target(target.path, config.model_type, reason)


def _fill_with_stand_ins(module: nn.Module) -> None:
    """Replace meta tensors with non-zero ones. A matrix repeats one row, and so takes no memory."""
    for part in module.modules():
        for tensors in (part._parameters, part._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and tensor.is_meta:
                    row = torch.linspace(1, 1.9, math.prod(tensor.shape[-1:])).to(tensor.dtype)
                    stand_in = row.view(tensor.shape[-1:]).expand(tensor.shape)
                    tensors[name] = nn.Parameter(stand_in, requires_grad=False)


class _ReachedLayer(Exception):
    """Ends a trial pass. Its argument is the shape of the layer's input."""


def _run(model: Any) -> Any:
    return model(input_ids=torch.arange(_TOKENS)[None] + 10, use_cache=False).logits


def _input_shape(model: Any, layer: Any) -> tuple[int, ...] | None:
    def stop(hidden_states: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        raise _ReachedLayer(hidden_states.shape)

    layer.forward = stop
    try:
        _run(model)
    except _ReachedLayer as reached:
        return tuple(reached.args[0])
    return None


def _measure_after_head(model: Any, head: Any) -> tuple[Tensor, float, float | None]:
    """Have the head give known values. Return its input, and the scale and cap that they get."""
    known = torch.empty(1, _TOKENS, head.out_features)
    known[0, 0], known[0, 1], known[0, 2] = _SMALL, _LARGE, torch.linspace(-50, 50, known.shape[2])
    inputs = []

    def give_known_values(state: Tensor) -> Tensor:
        inputs.append(state)
        return known.clone()

    head.forward = give_known_values
    logits = _run(model)
    from_small, from_large = logits[0, :2, 0].tolist()
    scale = from_small / _SMALL
    softcap = _rounded(from_large) if from_large < 0.5 * scale * _LARGE else None
    expected = cap_logits(known * scale, softcap)
    if logits.shape != known.shape or not logits.allclose(expected, rtol=1e-4, atol=1e-4):
        raise _Unsupported("changes its logits by more than a scale and a cap")
    return inputs[0], scale, softcap


def cap_logits(logits: Tensor, softcap: float | None) -> Tensor:
    """Squeeze the logits to within `softcap`, if there is one."""
    return torch.tanh(logits / softcap) * softcap if softcap else logits


def _rounded(measured: float) -> float:
    """Drop the digits that float32 does not have, so that a scale of 1 is exactly 1."""
    return float(f"{measured:.6g}")
