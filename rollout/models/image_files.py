"""An image as a user gives it. It stays a file's bytes until its pixels are needed."""

import base64
import hashlib
import io
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from numbers import Real
from pathlib import Path
from threading import Lock
from typing import Any

from cachetools import LRUCache, cached
from PIL import ExifTags, UnidentifiedImageError
from PIL import Image as pil

from rollout.errors import InputError

MAX_PIXELS = 80_000_000
# Pillow knows many more, and starts another program for one of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_SIZE_KEYS = ("min_pixels", "max_pixels", "resized_width", "resized_height")
_QUARTER_TURNS = (5, 6, 7, 8)  # of EXIF's orientations


class ImageFile:
    """Making one checks the file. Two with the same bytes are equal.

    Args:
        read: It gives the file's bytes, now and whenever they are needed.
        where: The row of a dataset that has it. Its pixels are then not decoded yet.
    """

    def __init__(self, read: Callable[[], bytes], path: str | None, where: str | None) -> None:
        self._read, self.path, self._where = read, path, where
        with self._explaining(""):
            data = read()
            self.digest = _digest(data)
            self.size = _checked_size(self.digest, data, where is None)  # width and height
        if where is None:  # the caller may change or delete it
            self._read = partial(bytes, data)

    @classmethod
    def of(cls, value: Any, folder: Path = Path(), where: str | None = None) -> "ImageFile":
        """From a PIL image, bytes, a ``data:`` URL, a path below ``folder``, or a dict of one."""
        if isinstance(value, Mapping):  # as datasets, verl, OpenAI and torchtune name it
            keys = "bytes", "image", "image_url", "url", "path", "content"
            found = next((value[key] for key in keys if value.get(key) is not None), None)
            if isinstance(encoded := value.get("base64") or value.get("data"), str):  # and MCP
                found = f"data:,{encoded}"
            file = cls.of(found, folder, where)
            if (size := _asked_size(value, *file.size)) == file.size:
                return file
            return cls(lambda: _as_file(file.open().resize(size)), None, where)
        if isinstance(value, ImageFile):
            return value
        if isinstance(value, pil.Image):
            return cls(partial(_as_file, value), None, where)
        if isinstance(value, bytes | bytearray):
            return cls(partial(bytes, value), None, where)
        if isinstance(value, partial):  # it reads a dataset's cell
            return cls(value, None, where)
        if not isinstance(value, str | os.PathLike):
            kind = "nothing" if value is None else f"a {type(value).__name__}"
            raise InputError(f"an image must be a PIL image, bytes or a path, and one is {kind}")
        text = os.fspath(value).strip().removeprefix("file://")
        if text.startswith("data:"):
            return cls(partial(base64.b64decode, text.partition(",")[2]), None, where)
        if "://" in text:
            raise InputError(f"the image {text!r:.200} is a URL, and nothing is fetched")
        if where is not None:  # a dataset may come from Windows
            text = text.replace("\\", "/")
        path = (folder / Path(text).expanduser()).absolute()
        return cls(path.read_bytes, str(path), where)

    def data(self) -> bytes:
        with self._explaining(self._prefix):
            if _digest(data := self._read()) != self.digest:
                raise ValueError("it has changed since it was first read")
        return data

    def open(self) -> pil.Image:
        """Its pixels as transformers' loader gives them: upright, and in RGB."""
        from transformers.image_utils import load_image

        data = self.data()
        with self._explaining(self._prefix):
            if (image := load_image(_opened(data))).size != self.size:
                raise ValueError(f"its header says {self.size}, and it is {image.size}")
        return image

    def data_url(self) -> str:
        kind, data = self.portable()
        return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"

    def portable(self) -> tuple[str, bytes]:
        """A format that every program reads, and the file in it."""
        data = self.data()
        if (kind := _opened(data).format) in ("JPEG", "PNG", "WEBP"):
            return kind.lower(), data
        self.open().save(file := io.BytesIO(), "PNG")
        return "png", file.getvalue()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageFile) and self.digest == other.digest

    def __hash__(self) -> int:
        return int(self.digest[:15], 16)  # the same in every process

    def __repr__(self) -> str:
        return f"<image {self.digest}>"

    def __str__(self) -> str:
        return self.path or repr(self)

    def __deepcopy__(self, _: Any) -> "ImageFile":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_read": partial(bytes, self.data())}

    @property
    def _prefix(self) -> str:
        return f"{self._where}: " if self._where else ""

    @contextmanager
    def _explaining(self, prefix: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each of Pillow's decoders has errors of its own
            problem = getattr(error, "strerror", None) or str(error)
            if isinstance(error, UnidentifiedImageError):
                problem = f"it is none of {', '.join(_FORMATS)}"
            name = f"the image {self.path:.300}" if self.path else "an image"
            raise InputError(f"{prefix}{name} cannot be read: {problem}") from error


def is_image(value: Any) -> bool:
    """Whether it is a PIL image, or the bytes of an image's file."""
    if isinstance(value, bytes):
        with suppress(Exception):  # each of Pillow's decoders has errors of its own
            return bool(_opened(value).format)
    return isinstance(value, pil.Image)


def with_pixels(value: Any) -> Any:
    """For the user's code: a copy of any lists and dicts, with a PIL image for each file."""
    return mapped(value, ImageFile.open)


def mapped(value: Any, change: Callable[[ImageFile], Any]) -> Any:
    """``value`` with each file in its lists and dicts changed. Those without any stay the same."""
    if isinstance(value, ImageFile):
        return change(value)
    if not any(files_in(value)):
        return value
    if isinstance(value, dict):
        return {key: mapped(item, change) for key, item in value.items()}
    return type(value)(mapped(item, change) for item in value)


def files_in(value: Any) -> Iterator[ImageFile]:
    if isinstance(value, ImageFile):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, dict | list | ImageFile):
                yield from files_in(item)


# An agent sends all its earlier images again with each call.
@cached(LRUCache(4096), key=lambda digest, _, decodes: (digest, decodes), lock=Lock())
def _checked_size(digest: str, data: bytes, decodes: bool) -> tuple[int, int]:
    """The size when upright. A file that is cut off is found out without decoding all of it."""
    image = _opened(data)
    _require_small(image)
    # A PNG file's own method decodes it, to look for EXIF after the pixels. TIFF's size is upright.
    read_exif = image.getexif if b"eXIf" in data else partial(pil.Image.getexif, image)
    is_turned = image.format != "TIFF" and read_exif().get(ExifTags.Base.Orientation)
    width, height = image.size
    image = _opened(data)
    image.draft(None, (1, 1))  # JPEG then decodes an eighth of each side
    if decodes or image.format in ("JPEG", "MPO"):
        image.load()
    else:
        image.verify()
    return (height, width) if is_turned in _QUARTER_TURNS else (width, height)


def _asked_size(part: Mapping[str, Any], width: int, height: int) -> tuple[int, int]:
    """An image's size under the keys beside it, which verl and Qwen's own loader obey."""
    asked = {key: part[key] for key in _SIZE_KEYS if part.get(key) is not None}
    if not all(isinstance(x, Real) and 1 <= float(x) < math.inf for x in asked.values()):
        raise InputError(f"an image has {asked!r:.200}, and each must be a positive number")
    if ("resized_width" in asked) != ("resized_height" in asked):
        raise InputError("an image needs both resized_width and resized_height, or neither")
    pixels = max(width * height, asked.get("min_pixels", 0))
    scale = math.sqrt(min(pixels, asked.get("max_pixels", pixels)) / (width * height))
    width = max(int(asked.get("resized_width", width * scale)), 1)
    height = max(int(asked.get("resized_height", height * scale)), 1)
    if width * height > MAX_PIXELS:
        raise InputError(f"an image has {asked!r:.200}, and the limit is {MAX_PIXELS:,} pixels")
    return width, height


def _require_small(image: pil.Image) -> None:
    if (pixels := image.width * image.height) > MAX_PIXELS:
        raise ValueError(f"it has {pixels:,} pixels, and the limit is {MAX_PIXELS:,}")


def _opened(data: bytes) -> pil.Image:
    return pil.open(io.BytesIO(data), formats=_FORMATS)


def _as_file(image: pil.Image) -> bytes:
    """In a format that takes no time to write."""
    from transformers.image_utils import load_image

    _require_small(image)
    load_image(image).save(file := io.BytesIO(), "PPM")
    return file.getvalue()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
