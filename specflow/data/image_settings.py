"""Settles whether rows with images are used, and identifies the image files that they name."""

from abc import abstractmethod
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self

from specflow.base.errors import UserError
from specflow.base.files import digest, file_digests, remembered
from specflow.base.settings import Settings
from specflow.chat.messages import Chat, image_urls
from specflow.data.readers import Source, read_chats
from specflow.data.readers.images import ImageFile
from specflow.data.request_filter import RequestFilter
from specflow.target.config import Target
from specflow.target.images import takes_images

_HUB_ROWS = 200  # that a hub data set is judged by
_SCAN_VERSION = 1  # raise it when the readers come to find other images in the same rows


class ImageSettings(Settings):
    """What `data` and `eval` share. A stage's `resolve` settles `images` for its target."""

    images: Literal["use", "skip"] | None = None  # null: use if the target takes images

    @abstractmethod
    def sources(self) -> list[Source]: ...

    @abstractmethod
    def request_filter(self) -> RequestFilter: ...

    def for_stage(self, stage: Any) -> Self:
        target = getattr(stage, "target", None)
        return self.for_target(target) if isinstance(target, Target) else self

    def for_target(self, target: Target) -> Self:
        is_used = self.images != "skip" and takes_images(target.resolve())
        if self.images == "use" and not is_used:
            raise UserError(
                f"data.images=use needs a target that takes images, and {target.path} takes none. "
                "Remove the setting, or name a vision-language model."
            )
        return self.model_copy(update={"images": "use" if is_used else "skip"})

    def has_images(self) -> bool:
        """Whether rows with images are used. A hub data set is judged by its first rows."""
        return self.images == "use" and any(self._scan(source)[0] for source in self.sources())

    def image_identity(self) -> dict[str, Any]:
        """Return what images add to a cache key, which is nothing for local files of text."""
        if self.images != "use":
            return {}
        sources = self.sources()
        if not (any(source.is_hub for source in sources) or self.has_images()):
            return {}
        return {"images": [_content_digest(self._files(source)) for source in sources]}

    def _files(self, source: Source) -> list[ImageFile]:
        if not source.is_hub:
            return [ImageFile(*fields) for fields in self._scan(source)[1]]
        # Its rows are not downloaded for a key, so any file in the folder may be one of theirs.
        folder = source.folder_of_images()
        paths = sorted(folder.rglob("*")) if folder else []
        return [ImageFile(str(folder), str(path.relative_to(str(folder)))) for path in paths]

    def _scan(self, source: Source) -> Any:
        """Return whether the chosen rows have images, and their files. The rows are read once."""
        chooser = self.request_filter()
        choice = [chooser.model, chooser.since, chooser.until]
        folders = [source.folder_of_images(file) for file in source.files()]
        key = [_SCAN_VERSION, source.identity(), choice, folders]
        return remembered(key, lambda: _read_images(source, chooser))


def _read_images(source: Source, chooser: RequestFilter) -> tuple[bool, list[list[str | None]]]:
    has_images = False
    files: dict[ImageFile, None] = {}  # an ordered set
    rows = read_chats([source], seed=0, uses_images=True)
    try:
        for row in islice(rows, _HUB_ROWS if source.is_hub else None):
            images = image_urls(row.messages) if isinstance(row, Chat) else []
            if images and isinstance(row, Chat) and chooser.is_wanted(row):
                has_images = True
                files |= {image: None for image in images if isinstance(image, ImageFile)}
    except UserError:
        # A fault in a file stops the stage too, if it reads that far. The hub's may be an outage.
        if source.is_hub:
            raise
    return has_images, [[file.folder, file.name] for file in files]


def _content_digest(files: list[ImageFile]) -> str:
    """Hash the names and contents of those files that can be read, wherever their folder is."""
    paths: dict[int, Path] = {}
    for index, file in enumerate(files):
        with suppress(ValueError):
            paths[index] = file.path()
    names = [[index, files[index].name] for index in paths]
    return digest([names, file_digests(list(paths.values()))])
