"""An image is a data URL, so that a row or a request that has one is whole by itself."""

import base64
import io
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 20_000_000
MAX_IMAGE_PIXELS = 50_000_000
TOO_LARGE = f"has more than {MAX_IMAGE_BYTES // 10**6} MB"
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def data_url(content: bytes) -> str:
    """Return an image file's content as a data URL. A `ValueError` says why it cannot be used."""
    from PIL import Image

    if len(content) > MAX_IMAGE_BYTES:
        raise ValueError(TOO_LARGE)
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            media_type = image.get_format_mimetype()
    except Image.DecompressionBombError:
        raise ValueError(f"has more than {MAX_IMAGE_PIXELS // 10**6} million pixels") from None
    except Exception:  # Pillow's decoders raise many kinds
        raise ValueError(f"is damaged, or is none of {', '.join(_FORMATS)}") from None
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def lossless_url(image: "Image") -> str:
    """Return an image that is in memory as a data URL."""
    content = io.BytesIO()
    image.convert("RGBA").save(content, "PNG", exif=image.getexif(), compress_level=1)
    return data_url(content.getvalue())


def probe_image() -> str:
    """A picture on which to compare two ways of running a target."""
    from PIL import Image

    return lossless_url(Image.effect_mandelbrot((224, 160), (-2, -1, 1, 1), quality=16))


@lru_cache(maxsize=64)  # a chat is rendered several times in a row
def image_size(url: str) -> tuple[int, int]:
    return open_image(url).size


def open_image(url: str) -> "Image":
    """Return the pixels that vLLM's server would give the model: upright, and RGB on white."""
    from PIL import Image, ImageOps

    content = io.BytesIO(base64.b64decode(url.partition(",")[2]))
    image = ImageOps.exif_transpose(Image.open(content, formats=_FORMATS)).convert("RGBA")
    on_white = Image.new("RGB", image.size, "white")
    on_white.paste(image, mask=image)
    return on_white
