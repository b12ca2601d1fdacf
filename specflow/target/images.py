"""Whether a target takes images, and what its own processor makes of one. Imports no torch."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from specflow.base.errors import UserError, first_line
from specflow.target.config import Target

if TYPE_CHECKING:
    from PIL.Image import Image

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def takes_images(target: Target) -> bool:
    """Whether it has a vision tower, and the files that say how to prepare an image for it."""
    has_tower = bool(target.read_file("config.json").get("vision_config"))
    return has_tower and any(map(target.repository().has, _PROCESSOR_FILES))


class ImageProcessor:
    """The target's processor, with `target.image_options`.

    A chat template writes one `placeholder` for an image. The processor expands that to the image's
    tokens, which depend only on its size.
    """

    def __init__(self, target: Target) -> None:
        from transformers import AutoProcessor

        self._target = target
        try:
            self._processor = AutoProcessor.from_pretrained(target.path, **target.loading_options())
            self.placeholder = str(self._processor.image_token)
        except (AttributeError, ImportError, OSError, ValueError) as error:
            raise UserError(
                f"Cannot load {target.path}'s image processor: {first_line(error)} Mend that, or "
                "leave out the rows with images by data.images=skip."
            ) from None
        self.placeholder_id: int = self._processor.tokenizer.convert_tokens_to_ids(self.placeholder)
        self.tokens = lru_cache(maxsize=4096)(self._tokens)

    def inputs(self, image: "Image", text: str | None = None) -> Any:
        """The model's inputs for an image alone, or within a text that has its placeholder."""
        return self._processor(
            text=text or self.placeholder,
            images=[image],
            return_tensors="pt",
            add_special_tokens=False,
            **self._target.image_options or {},
        )

    def _tokens(self, size: tuple[int, int]) -> list[int]:
        """The tokens of any image with this width and height."""
        from PIL import Image

        return list(self.inputs(Image.new("RGB", size))["input_ids"][0].tolist())
