"""Whether a target takes images, and what its own processor makes of one. Imports no torch."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from specflow.base.decode_requests import PromptImage, TargetInput
from specflow.base.errors import UserError, first_line
from specflow.base.images import image_size, open_image, probe_image
from specflow.target.config import Target

if TYPE_CHECKING:
    from PIL.Image import Image

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_PROBE_TEXT = ("Look at this:\n", "\nWhat does the picture show, and where is it brightest?")


def takes_images(target: Target) -> bool:
    """Whether it has a vision tower, and the files that say how to prepare an image for it."""
    has_tower = bool(target.read_file("config.json").get("vision_config"))
    return has_tower and any(map(target.repository().has, _PROCESSOR_FILES))


def images_error(target: Target, reason: str) -> UserError:
    """The refusal of a target whose images specflow cannot run in Transformers."""
    return UserError(
        f"specflow cannot show images to {target.path} in Transformers: {reason}. Use "
        "generate.backend=vllm and engine=vllm, or data.images=skip."
    )


class ImageProcessor:
    """The target's processor, with `target.image_options`.

    A chat template writes one `placeholder` for an image. The processor expands that to the image's
    tokens, which depend only on its size.
    """

    def __init__(self, target: Target) -> None:
        from transformers import AutoProcessor

        self._target = target
        self.tokens = lru_cache(maxsize=4096)(self._tokens)
        try:
            self._processor = AutoProcessor.from_pretrained(target.path, **target.loading_options())
            self.placeholder = str(self._processor.image_token)
            self._check()
        except Exception as error:  # a processor's own code may raise anything
            raise UserError(
                f"Cannot use {target.path}'s image processor: {first_line(error)} Check "
                "target.image_options, or leave out the rows with images by data.images=skip."
            ) from None
        self.placeholder_id: int = self._processor.tokenizer.convert_tokens_to_ids(self.placeholder)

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

    def expanded(self, url: str) -> str:
        """The text that takes the place of an image's placeholder."""
        tokens = self.tokens(image_size(url))
        return str(self._processor.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def locate(self, tokens: list[int], urls: Sequence[str]) -> list[PromptImage]:
        """Find the images in a sequence that has them in this order, and may end between two."""
        text = "".join(map(chr, tokens))  # a character per token, so that str.find does the search
        images, position = [], 0
        for url in urls:
            own_text = "".join(map(chr, self.tokens(image_size(url))))
            start = text.find(own_text, position)
            if start < 0:
                break
            position = start + len(own_text)
            images.append(PromptImage(url, start, position))
        return images

    def probe(self) -> tuple[TargetInput, Any]:
        """A sentence around an image, as specflow has it and as the processor gives it."""
        url = probe_image()
        before, after = _PROBE_TEXT
        inputs = self.inputs(open_image(url), before + self.placeholder + after)
        tokens = inputs["input_ids"][0].tolist()
        return TargetInput(tokens, self.locate(tokens, [url])), inputs

    def _check(self) -> None:
        """Refuse a processor whose tokens for an image depend on the text around it."""
        (tokens, images), _ = self.probe()
        before, after = _PROBE_TEXT
        text = before + self.expanded(probe_image()) + after
        if not images or self._processor.tokenizer.encode(text, add_special_tokens=False) != tokens:
            raise ValueError("It joins an image's tokens with the text around them.")
