"""Finds the file that a row's cell means, and decodes it as a viewer would show it: upright, in RGB, on white."""

import base64
import binascii
import io
import json
import os
import re
import stat
import warnings
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import Image as Pillow
from PIL import ImageOps

from llmft.data.readers.rows import BadRow, excerpt, kind_of
from llmft.io import storage
from llmft.types.examples import ImageSource

MOST_PIXELS = 80_000_000
MOST_BYTES = 100_000_000
MOST_IMAGES = 100
"""The limit for one row."""
FROM_THE_DATA_FILE = " A path starts at the data file's folder."

# Pillow knows more formats, but reads some of them by running another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_WHERE_KEYS = ("bytes", "data", "base64", "source", "image", "image_url", "url", "path", "value")
"""The keys under which tools put an image, or an object that has one of these keys again."""
_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def source_of(cell: Any, folder: str) -> ImageSource | None:
    """Returns the absolute path or the bytes that a cell or a content part gives, or None if it gives neither."""
    if isinstance(cell, dict):
        key = next((key for key in _WHERE_KEYS if cell.get(key)), None)
        if key in ("bytes", "data", "base64") and isinstance(cell[key], str) and not cell[key].startswith("data:"):
            return _from_base64(cell[key])
        return source_of(cell[key], folder) if key else None
    if cell is None or isinstance(cell, bytes):
        return cell
    if not isinstance(cell, str):
        raise BadRow(f"an image is {kind_of(cell)}. Give its path, its bytes or a data: address.")
    text = cell.strip()
    if text.startswith("data:"):
        return _from_base64(text.partition(",")[2])
    path = unquote(text.removeprefix("file://")) if text.startswith("file://") else os.path.expanduser(text)
    if _ADDRESS.match(path):
        raise BadRow(
            f"the image {excerpt(text.partition('?')[0])} is an address on the web, and llmft fetches none. Download "
            "it, and give its path."
        )
    if storage.is_remote(folder) and not os.path.isabs(path):
        raise BadRow(
            f"the image {excerpt(text)} would lie beside a remote file, and llmft fetches none. Copy the folder to "
            "this machine, or put the images' bytes into a Parquet file."
        )
    return os.path.abspath(os.path.join(folder, path))


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except (binascii.Error, ValueError):
        raise BadRow(f"an image's data, {excerpt(text, 20)}, is not valid base64. Encode it again.") from None


def name_of(source: ImageSource) -> str:
    return f"the image {source!r:.300}" if isinstance(source, str) else "an image that the row holds"


def state_of(path: str) -> str:
    """Returns a line of JSON that starts with the path, and that changes whenever the file does."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return json.dumps([path, status.st_size, status.st_mtime_ns, status.st_ctime_ns]) + "\n"
    return json.dumps([path]) + "\n"


def read(source: ImageSource) -> bytes:
    try:
        if not isinstance(source, str):
            content = bytes(source)
        elif not stat.S_ISREG(os.stat(source).st_mode):
            raise BadRow(f"{name_of(source)} is not a file. Give the path of one.")
        else:
            with open(source, "rb") as file:
                content = file.read(min(os.fstat(file.fileno()).st_size, MOST_BYTES) + 1)
    except FileNotFoundError:
        raise BadRow(f"{name_of(source)} does not exist.{FROM_THE_DATA_FILE}") from None
    except (OSError, ValueError) as error:
        raise BadRow(f"{name_of(source)} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    if len(content) > MOST_BYTES:
        raise BadRow(f"{name_of(source)} is larger than the limit of {MOST_BYTES // 10**6} MB. Save it smaller.")
    return content


def decode(content: bytes, name: str) -> Pillow.Image:
    """`name` is what an error calls the image."""
    too_large = BadRow(f"{name} has more than the limit of {MOST_PIXELS:,} pixels. Save it smaller.")
    try:
        with warnings.catch_warnings(action="ignore"):
            picture = Pillow.open(io.BytesIO(content), formats=_FORMATS)
            if picture.width * picture.height > MOST_PIXELS:
                raise too_large
            # A camera's MPO is a JPEG whose further frames are only previews.
            if getattr(picture, "is_animated", False) and picture.format != "MPO":
                raise BadRow(f"{name} has several frames or pages. Save each as an image of its own.")
            return _as_rgb(ImageOps.exif_transpose(picture), name)
    except BadRow:
        raise
    except Pillow.DecompressionBombError:
        raise too_large from None
    except Pillow.UnidentifiedImageError:
        raise BadRow(f"{name} is in none of the formats {', '.join(_FORMATS)}. Convert it.") from None
    except Exception as error:  # each decoder has errors of its own
        raise BadRow(f"{name} is damaged ({str(error).rstrip('.')}). Copy or save it again.") from None


def _as_rgb(picture: Pillow.Image, name: str) -> Pillow.Image:
    """Pillow's own conversion would clip 16 bits to white, and show whatever colour a transparent pixel has."""
    if picture.mode.startswith(("I", "F")):
        values = np.asarray(picture)
        if picture.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
            raise BadRow(f"{name} has values with no fixed range for black and white. Save it in 8 or 16 bits.")
        picture = Pillow.fromarray(np.rint(values / 257).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Pillow.alpha_composite(Pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def as_png(picture: Pillow.Image) -> bytes:
    file = io.BytesIO()
    _as_rgb(ImageOps.exif_transpose(picture), "an image").save(file, "PNG", compress_level=1)
    return file.getvalue()


def with_pictures_as_bytes(value: Any) -> Any:
    """Replaces Pillow's images, at any depth, with objects such as a Parquet file has."""
    if isinstance(value, Pillow.Image):
        return {"bytes": as_png(value)}
    if isinstance(value, dict):
        return {key: with_pictures_as_bytes(item) for key, item in value.items()}
    return list(map(with_pictures_as_bytes, value)) if isinstance(value, list) else value
