"""Reading a message's images, within limits, as plain RGB pictures. No URL is ever fetched."""

import base64
import io
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trtgen.errors import ArgumentError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGES = 100  # This bounds a request.
MAX_BYTES = 64 * 2**20  # This bounds an image's file.
MAX_PIXELS = 80_000_000
MAX_JPEG_PIXELS = 320_000_000  # A JPEG can be decoded at a smaller size.
WORKING_PIXELS = 25_000_000  # No model sees as many, so a larger image is first reduced to these.
MAX_TOTAL_PIXELS = 1_500_000_000  # This bounds all images of a request together.

PART_TYPES = "image", "image_url", "input_image"
FORMATS = "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"  # JPEG is opened apart from these.
JPEG_SIGNATURE = b"\xff\xd8\xff"
SEND_BYTES = "Send the image itself, as a URL such as data:image/png;base64,iVBORw0..."


def read_images(parts: Sequence[Mapping[str, Any]], opens_files: bool) -> Iterator["Image"]:
    """Yield the picture of each image part. All are held to the limits before any is decoded."""
    if len(parts) > MAX_IMAGES:
        raise ArgumentError(f"The prompt has {len(parts)} images, and the limit is {MAX_IMAGES}.")
    if not find_spec("PIL"):
        raise ArgumentError("Images need Pillow. Run: pip install 'trtgen[images]'")
    opened = []
    for number, part in enumerate(parts, start=1):
        with _naming(number):
            opened.append(_open(_source_of(part), opens_files))
    if sum(image.width * image.height for image in opened) > MAX_TOTAL_PIXELS:
        raise ArgumentError(f"The images have more than {MAX_TOTAL_PIXELS:,} pixels together.")
    for number in range(1, len(parts) + 1):
        with _naming(number):
            picture = _as_rgb(_upright(opened.pop(0)))
        factor = _reduction(picture)
        yield picture.reduce(factor) if factor > 1 else picture


def _source_of(part: Mapping[str, Any]) -> Any:
    """Find the image in a part as transformers, OpenAI or Anthropic write it."""
    match part:
        case {"image_url": {"url": url}} | {"source": {"type": "url", "url": url}}:
            return url
        case {"source": {"type": "base64", "data": str(data)}} | {"base64": str(data)}:
            return _from_base64(data)
        case {"source": {"type": kind}}:
            raise ArgumentError(f"has a source of the type {kind!r:.80}. {SEND_BYTES}")
    for field in "image", "image_url", "url", "path":
        if part.get(field) is not None:
            return part[field]
    raise ArgumentError('has no content. Write {"type": "image", "image": ...}.')


def _open(source: Any, opens_files: bool) -> "Image":
    """Read an image's header, and refuse an image that is too large."""
    from PIL import Image

    if isinstance(source, Image.Image):
        image = source
    else:
        image = _open_bytes(_bytes_of(source, opens_files))
    width, height = image.size
    limit = MAX_JPEG_PIXELS if image is source or image.format == "JPEG" else MAX_PIXELS
    if not 0 < width * height <= limit:
        raise ArgumentError(f"has {width} x {height} pixels, and the limit is {limit:,}.")
    factor = _reduction(image)
    if factor > 1 and image is not source:  # Only a JPEG takes this hint.
        image.draft(None, (max(1, width // factor), max(1, height // factor)))
    return image


def _reduction(image: "Image") -> int:
    return math.ceil(math.sqrt(image.width * image.height / WORKING_PIXELS))


def _open_bytes(content: bytes) -> "Image":
    from PIL import Image, JpegImagePlugin, UnidentifiedImageError

    if content.startswith(JPEG_SIGNATURE):  # `Image.open` would refuse the photos of some phones.
        return JpegImagePlugin.JpegImageFile(io.BytesIO(content))
    try:
        return Image.open(io.BytesIO(content), formats=FORMATS)
    except Image.DecompressionBombError:
        raise ArgumentError(f"has more pixels than the limit of {MAX_PIXELS:,}.") from None
    except UnidentifiedImageError:
        kind = "is in HEIC" if content[4:11] == b"ftyphei" else "is damaged, or in another format"
        raise ArgumentError(f"{kind}. trtgen reads JPEG, {', '.join(FORMATS)}.") from None


def _bytes_of(source: Any, opens_files: bool) -> bytes:
    if isinstance(source, bytes | bytearray):
        _check_size(len(source))
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(
            f"must be a PIL image, a path, bytes or a data URL, not {source!r:.80}."
        )
    name = os.fsdecode(source)
    if name[:5].lower() == "data:":
        header, _, data = name.partition(",")
        if not header.lower().endswith(";base64"):
            raise ArgumentError(f"is a data URL without base64. {SEND_BYTES}")
        return _from_base64(data)
    if not opens_files:
        raise ArgumentError(
            f"is {name!r:.80}, and the server opens no path and fetches no URL. {SEND_BYTES}"
        )
    if "://" in name:
        raise ArgumentError(f"is {name!r:.80}, and trtgen fetches no URL. Download it first.")
    path = Path(name).expanduser()
    if not path.is_file():
        raise ArgumentError(f"is {name!r:.200}, and there is no such file.")
    _check_size(path.stat().st_size)
    return path.read_bytes()


def _from_base64(text: str) -> bytes:
    _check_size(len(text) * 3 // 4 - 2)
    try:  # This takes line ends, the alphabet for URLs and missing padding too.
        return base64.urlsafe_b64decode(text + "==")
    except ValueError as error:
        raise ArgumentError(f"is not valid base64: {error}.") from None


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BYTES:
        raise ArgumentError(f"has {num_bytes:,} bytes, and the limit is {MAX_BYTES:,}.")


def _upright(image: "Image") -> "Image":
    """Decode an image, and turn it as its EXIF data says. Damage to that data alone is ignored."""
    from PIL import ExifTags, ImageOps

    image.load()
    with suppress(Exception):  # Pillow's parser of EXIF raises errors of many classes.
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            return ImageOps.exif_transpose(image)
    return image


def _as_rgb(image: "Image") -> "Image":
    """Convert to 8 bits for each channel. What is transparent becomes white, as in a viewer."""
    from PIL import Image

    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255.
        values = np.nan_to_num(np.asarray(image, np.float32))
        if image.mode.startswith("I;16") or values.max() > 255:
            values /= 257
        elif image.mode == "F" and values.max() <= 1:
            values *= 255
        image = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _naming(number: int) -> Iterator[None]:
    """Say which image is at fault. The messages of this file's errors lack their subject."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"Image {number} {error}") from None
    except Exception as error:  # Pillow's decoders raise errors of many classes.
        raise ArgumentError(f"Image {number} cannot be read: {error!s:.200}") from error
