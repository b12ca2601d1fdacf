"""Turn an image into the inputs of the target's text model, with the target's own code.

The whole model is run on the image's tokens alone, and stopped as it calls its text model. Those
arguments have the image's embeddings, and whatever else a family needs, such as Qwen3-VL's
positions on three axes and its DeepStack features. So nothing here knows a family.
"""

from typing import Any, NoReturn

import torch
from accelerate.utils import send_to_device
from torch import nn

from specflow.base.files import digest
from specflow.base.images import open_image
from specflow.target.config import Target
from specflow.target.images import ImageProcessor, images_error

Arguments = dict[str, Any]

_MAX_KEPT_BYTES = 1 << 30  # of images' embeddings
# In host memory, the oldest first. A stage that loads the target several times shares them.
_encoded: dict[str, Arguments] = {}


def forget_images() -> None:
    """Have every image encoded again, as a timing must."""
    _encoded.clear()


class _ReachedTextModel(Exception):
    """Ends a pass. Its argument has those of the text model."""


def _stop(module: nn.Module, positional: tuple[Any, ...], arguments: Arguments) -> NoReturn:
    raise _ReachedTextModel(arguments)


class ImageEncoder:
    """Runs the vision tower once for each image, however many prompts and turns have it."""

    def __init__(self, target: Target, model: Any, decoder: nn.Module) -> None:
        self.processor = ImageProcessor(target)
        self._target, self._model, self._decoder = target, model, decoder
        self._target_key = digest([target.identity(), str(model.dtype), model.device.type])

    def arguments(self, url: str) -> Arguments:
        """Return the text model's arguments for an image's tokens, as if they came first."""
        key = digest([self._target_key, url])
        if key not in _encoded:
            kept_bytes = sum(kept["inputs_embeds"].nbytes for kept in _encoded.values())
            while kept_bytes > _MAX_KEPT_BYTES:
                kept_bytes -= _encoded.pop(next(iter(_encoded)))["inputs_embeds"].nbytes
            _encoded[key] = send_to_device(self._encode(url), "cpu")
        return dict(send_to_device(_encoded[key], self._model.get_input_embeddings().weight.device))

    @torch.inference_mode()
    def _encode(self, url: str) -> Arguments:
        inputs = self.processor.inputs(open_image(url)).to(self._model.device, self._model.dtype)
        inputs.pop("attention_mask", None)
        arguments: Arguments = {}
        with self._decoder.register_forward_pre_hook(_stop, with_kwargs=True):
            try:
                self._model(**inputs, use_cache=False)
            except _ReachedTextModel as reached:
                (arguments,) = reached.args
        if arguments.get("inputs_embeds") is None:
            raise images_error(self._target, "only its text model is loaded")
        if arguments.get("position_ids") is None:
            arguments["position_ids"] = torch.arange(inputs["input_ids"].shape[1])[None]
        return arguments
