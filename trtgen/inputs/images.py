"""Reading a message's images, within limits, as plain RGB pictures. No URL is ever fetched."""

import base64
import io
import math
import os
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trtgen.errors import ArgumentError

if TYPE_CHECKING:
    from PIL.Image import Image, Transpose

MAX_IMAGES = 100  # This bounds a request.
MAX_BYTES = 64 * 2**20  # This bounds an image's file.
MAX_PIXELS = 80_000_000
MAX_JPEG_PIXELS = 320_000_000  # A JPEG can be decoded at a smaller size.
WORKING_PIXELS = 25_000_000  # No model sees as many, so a larger image is first reduced to these.
MAX_TOTAL_PIXELS = 1_500_000_000  # This bounds all images of a request together.

PART_TYPES = "image", "image_url", "input_image"
FORMATS = "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"  # JPEG is opened apart from these.
JPEG_SIGNATURE = b"\xff\xd8\xff"
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_METADATA = b"iCCP", b"iTXt", b"tEXt", b"zTXt"  # These chunks hold a colour profile or text.
# For each EXIF orientation, this names the transposition that makes the image upright.
TRANSPOSITIONS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
SEND_BYTES = "Send the image itself, as a URL such as data:image/png;base64,iVBORw0..."

# Pillow decodes on first use, which is not thread-safe, and requests may share a caller's image.
_callers_images = threading.Lock()


class OpenedImage(NamedTuple):
    """An image whose header has been read, and found within the limits."""

    number: int  # This counts the prompt's images from 1.
    image: "Image"
    file: bytes | None  # A caller's PIL image has none.

    def decode(self) -> "Image":
        """Return the picture upright, in 8-bit RGB, and with at most `WORKING_PIXELS`."""
        with _naming(self.number):
            with _callers_images if self.file is None else nullcontext():
                self.image.load()
                transposition = _transposition(self.image)
            picture = _as_rgb(self.image)
        if transposition is not None:
            picture = picture.transpose(transposition)
        factor = _reduction(picture)
        return picture.reduce(factor) if factor > 1 else picture


def open_images(parts: Sequence[Mapping[str, Any]], opens_files: bool) -> Iterator[OpenedImage]:
    """Yield the image of each part. All are held to the limits before the first is yielded."""
    if len(parts) > MAX_IMAGES:
        raise ArgumentError(f"The prompt has {len(parts)} images, and the limit is {MAX_IMAGES}.")
    if not find_spec("PIL"):
        raise ArgumentError("Images need Pillow. Run: pip install 'trtgen[images]'")
    opened = deque[OpenedImage]()
    for number, part in enumerate(parts, start=1):
        with _naming(number):
            opened.append(OpenedImage(number, *_open(_source_of(part), opens_files)))
    if sum(each.image.width * each.image.height for each in opened) > MAX_TOTAL_PIXELS:
        raise ArgumentError(f"The images have more than {MAX_TOTAL_PIXELS:,} pixels together.")
    while opened:  # No reference stays here, so each image's pixels are freed after their use.
        yield opened.popleft()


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


def _open(source: Any, opens_files: bool) -> tuple["Image", bytes | None]:
    """Read an image's header, and refuse one that is too large. Return it, and its file."""
    from PIL import Image

    if isinstance(source, Image.Image):
        file = None
        image = source
    else:
        file = _bytes_of(source, opens_files)
        image = _open_bytes(file)
    width, height = image.size
    limit = MAX_JPEG_PIXELS if image is source or image.format == "JPEG" else MAX_PIXELS
    if not 0 < width * height <= limit:
        raise ArgumentError(f"has {width} x {height} pixels, and the limit is {limit:,}.")
    factor = _reduction(image)
    if factor > 1 and image is not source:  # Only a JPEG takes this hint.
        image.draft(None, (max(1, width // factor), max(1, height // factor)))
    return image, file


def _reduction(image: "Image") -> int:
    return math.ceil(math.sqrt(image.width * image.height / WORKING_PIXELS))


def _open_bytes(content: bytes) -> "Image":
    from PIL import Image, JpegImagePlugin, UnidentifiedImageError

    if content.startswith(JPEG_SIGNATURE):  # `Image.open` would refuse the photos of some phones.
        return JpegImagePlugin.JpegImageFile(io.BytesIO(content))
    try:
        if content.startswith(PNG_SIGNATURE):
            with suppress(ValueError, UnidentifiedImageError):
                return Image.open(io.BytesIO(content), formats=["PNG"])
            content = _without_metadata(content)
        return Image.open(io.BytesIO(content), formats=FORMATS)
    except Image.DecompressionBombError:
        raise ArgumentError(f"has more pixels than the limit of {MAX_PIXELS:,}.") from None
    except UnidentifiedImageError:
        kind = "is in HEIC" if b"heic" in content[:32] else "is damaged, or in another format"
        raise ArgumentError(f"{kind}. trtgen reads JPEG, {', '.join(FORMATS)}.") from None


def _without_metadata(png: bytes) -> bytes:
    """Drop the chunks before a PNG's pixels that Pillow refuses if they are large or damaged."""
    start = len(PNG_SIGNATURE)
    kept = [PNG_SIGNATURE]
    while (kind := png[start + 4 : start + 8]).isalpha() and kind != b"IDAT":
        end = start + 12 + int.from_bytes(png[start : start + 4])
        if kind not in PNG_METADATA:
            kept.append(png[start:end])
        start = end
    return b"".join([*kept, png[start:]])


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
        raise ArgumentError(f"is {name!r:.80}, and trtgen fetches no URL. Give a file's path.")
    path = Path(name).expanduser()
    if not path.is_file():
        problem = "that is not a regular file" if path.exists() else "there is no such file"
        raise ArgumentError(f"is {name!r:.200}, and {problem}.")
    _check_size(path.stat().st_size)
    return path.read_bytes()


def _from_base64(text: str) -> bytes:
    _check_size(len(text) * 3 // 4 - 2)
    if text.startswith("data:"):
        raise ArgumentError("has the start of a data URL within its base64. Leave that out.")
    try:  # This takes line ends, the alphabet for URLs and missing padding too.
        return base64.urlsafe_b64decode(text + "==")
    except ValueError as error:
        raise ArgumentError(f"is not valid base64: {error}.") from None


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BYTES:
        raise ArgumentError(f"has {num_bytes:,} bytes, and the limit is {MAX_BYTES:,}.")


def _transposition(image: "Image") -> "Transpose | None":
    """Return how the EXIF data says to turn a decoded image. Damage to that data is ignored.

    `ImageOps.exif_transpose` also writes the data anew, which fails if any tag has an odd type.
    """
    from PIL import ExifTags, Image

    with suppress(Exception):  # Pillow's parser of EXIF raises errors of many classes.
        return Image.Transpose[TRANSPOSITIONS[image.getexif()[ExifTags.Base.Orientation]]]
    return None


def _as_rgb(image: "Image") -> "Image":
    """Convert to 8 bits for each channel. What is transparent becomes white, as in a viewer."""
    from PIL import Image

    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255.
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = _white_level(image.mode, values.max())
        if "transparency" in image.info:
            values[values == image.info["transparency"]] = white
        image = Image.fromarray((values.clip(0, white) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def _white_level(mode: str, brightest: float) -> int:
    """Guess which value stands for white. Filtering can leave some values a little above it."""
    if mode == "F" and brightest < 2:
        return 1
    return 255 if mode in ("I", "F") and brightest < 2 * 255 else 65535


@contextmanager
def _naming(number: int) -> Iterator[None]:
    """Say which image is at fault. The messages of this file's errors lack their subject."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"Image {number} {error}") from None
    except Exception as error:  # Pillow's decoders raise errors of many classes.
        cause = str(error) or "its file may have been closed before Pillow loaded it."
        raise ArgumentError(f"Image {number} cannot be read: {cause:.200}") from error
