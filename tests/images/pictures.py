"""Pictures that the tests draw, and messages that hold them."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw


def noise(width, height, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    )


def shape(kind, colour, size=256):
    picture = Image.new("RGB", (size, size), "white")
    getattr(ImageDraw.Draw(picture), kind)([size // 5] * 2 + [4 * size // 5] * 2, fill=colour)
    return picture


def saved(picture, file_format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, file_format, **options)
    return file.getvalue()


def as_base64(picture):
    return base64.b64encode(saved(picture)).decode()


def data_url(picture):
    return f"data:image/png;base64,{as_base64(picture)}"


def user(*items):
    """A user's message. An item is a text, a part, or an image in any form but a str."""
    return {"role": "user", "content": [_part(item) for item in items]}


def _part(item):
    if isinstance(item, str):
        return {"type": "text", "text": item}
    return item if isinstance(item, dict) else {"type": "image", "image": item}
