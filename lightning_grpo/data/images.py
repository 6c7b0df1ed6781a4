"""Opens images so that they look to the model as they do to a person."""

import base64
import hashlib
import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from lightning_grpo.errors import DataError

MAX_ASPECT_RATIO = 500  # processors scale the short side up, and the long one with it
_in_turn = threading.Lock()


def _white_level(mode: str, brightest: float) -> int:
    """The value that stands for white in an image of integers or floats."""
    if mode == "F" and brightest <= 1:
        return 1
    if mode.startswith("I;16") or brightest > 255:
        return 65535
    return 255


def _to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # `convert` would clip 16-bit and float values to white or black
        values = np.asarray(image, dtype=np.float32)
        scaled = values * (255 / _white_level(image.mode, values.max()))
        image = Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def data_url(image: Image.Image) -> str:
    """The image as a server takes it in a request."""
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


@dataclass(frozen=True, slots=True)
class ImageSource:
    """A PIL image, a path, bytes or a cell of a `datasets` Image column. Calling it gives the image in RGB."""

    value: Any
    where: str
    folder: Path
    max_pixels: int

    def __call__(self) -> Image.Image:
        with self.opened() as image:
            return _to_rgb(image)

    def _file(self) -> Path | io.BytesIO:
        value = self.value
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, bytes | bytearray):
            return io.BytesIO(value)
        if not isinstance(value, str | PathLike):
            raise DataError(f"{self.where}: an image is a {type(value).__name__}. Give a path, bytes or a PIL image.")
        if "://" in str(value):
            raise DataError(f"{self.where}: {value} is a URL. Download the image and give its path.")
        path = self.folder / Path(value).expanduser()
        if not path.is_file():
            path = self.folder / str(value).strip().replace("\\", "/")  # as typed on Windows
        if not path.is_file():
            raise DataError(f"{self.where}: the image {value} is missing. Paths count from {self.folder.resolve()}.")
        return path

    def check_exists(self) -> None:
        if not isinstance(self.value, Image.Image):
            self._file()

    def digest(self) -> str:
        """A hash of the image's content, whatever its file is called."""
        if isinstance(self.value, Image.Image):
            with self.opened() as image:
                return f"{image.mode} {image.size} {image.getpalette()} {hashlib.sha256(image.tobytes()).hexdigest()}"
        file = self._file()
        content = file.open("rb") if isinstance(file, Path) else file
        with content:
            return hashlib.file_digest(content, "sha256").hexdigest()

    @contextmanager
    def opened(self) -> Iterator[Image.Image]:
        """The image with its size checked, before any pixel is decoded."""
        try:
            if isinstance(self.value, Image.Image):
                with _in_turn:  # several rows may hold this very object, which reads its file when first used
                    self._within_limit(self.value).load()
                yield self.value
            else:
                with _in_turn, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                    image = Image.open(self._file())
                with image:
                    yield self._within_limit(image)
        except Image.DecompressionBombError as error:
            raise DataError(f"{self.where}: an image is far past max_image_pixels. Scale it down. {error}") from error
        except (OSError, SyntaxError) as error:
            name = self.value if isinstance(self.value, str | PathLike) else "an image"
            raise DataError(f"{self.where}: {name} is broken or not an image ({error}). Replace it.") from error

    def _within_limit(self, image: Image.Image) -> Image.Image:
        which = f"{self.where}: an image of {image.width} × {image.height}"
        if image.width * image.height > self.max_pixels:
            raise DataError(f"{which} is past max_image_pixels={self.max_pixels:,}. Scale it down, or raise that.")
        if max(image.size) >= MAX_ASPECT_RATIO * min(image.size):
            raise DataError(f"{which} is {MAX_ASPECT_RATIO} or more times as long as it is wide. Crop or pad it.")
        return image
