"""Images as people save and send them, their limits, and their places in a prompt."""

import base64
import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers
from PIL import ExifTags, Image, ImageOps

from tests.images import checkpoints
from tests.images.pictures import as_base64, data_url, noise, saved, shape, user
from trtgen import Generator
from trtgen.engine.folder import Engine
from trtgen.errors import ArgumentError, PromptTooLong
from trtgen.inputs import images
from trtgen.inputs.images import open_images
from trtgen.inputs.tokenizer import Tokenizer

CLEAN = noise(24, 16)
GREY = CLEAN.convert("L")


@pytest.fixture
def tokenizer_of(tiny):
    def make(case="qwen3_vl", template=None, max_context=1024):
        engine = Engine(tiny(case).engine)
        conventions = engine.conventions._replace(encoder=engine.manifest.encoder)
        return Tokenizer(conventions.with_template(template), engine.vocabulary, max_context)

    return make


def read(image, opens_files=True):
    part = image if isinstance(image, dict) else {"type": "image", "image": image}
    picture = next(open_images([part], opens_files)).decode()
    assert picture.mode == "RGB"
    return np.asarray(picture)


def rotated():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(CLEAN.transpose(Image.Transpose.ROTATE_90), exif=exif)


def with_an_odd_exif_tag():
    """Beside its orientation, it has a resolution that is a text and not a fraction."""
    tags = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    return saved(CLEAN.transpose(Image.Transpose.ROTATE_90), exif=exif)


def with_a_chunk(kind, data, crc_error=0):
    png = saved(CLEAN)
    crc = zlib.crc32(kind + data) + crc_error
    return png[:33] + struct.pack(">I", len(data)) + kind + data + struct.pack(">I", crc) + png[33:]


def row(values, dtype):
    return Image.fromarray(np.array([values], dtype))


def png_header(width, height):
    """The start of a PNG, which claims a size and has no pixels."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunk = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    return b"\x89PNG\r\n\x1a\n" + chunk + struct.pack(">I", 0) + b"IDAT"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (rotated(), CLEAN),
        (saved(CLEAN, exif=b"Exif\0\0damaged"), CLEAN),
        (with_an_odd_exif_tag(), CLEAN),
        (with_a_chunk(b"zTXt", b"history\0\0" + zlib.compress(bytes(2**21))), CLEAN),
        (with_a_chunk(b"iCCP", b"sRGB\0\0" + zlib.compress(b"a"), crc_error=1), CLEAN),
        (saved(row([0, 300, 9 * 257], np.uint16), transparency=300), row([0, 255, 9], np.uint8)),
        (saved(row([0, 0.2, 1.02], np.float32), "TIFF"), row([0, 51, 255], np.uint8)),
        (row([0, 51, 257], np.float32), row([0, 51, 255], np.uint8)),
        (saved(CLEAN, "WEBP", lossless=True), CLEAN),
        (saved(CLEAN.convert("CMYK"), "TIFF"), CLEAN),
        (saved(CLEAN.convert("RGBA")), CLEAN),
        (saved(GREY), GREY),
        (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
        (saved(Image.new("RGBA", (3, 2), (9, 0, 0, 0))), Image.new("L", (3, 2), 255)),
        (saved(Image.new("P", (3, 2)), "GIF", transparency=0), Image.new("L", (3, 2), 255)),
        (saved(Image.new("LA", (3, 2), (0, 51))), Image.new("L", (3, 2), 204)),
        (data_url(CLEAN), CLEAN),
        ({"type": "image_url", "image_url": {"url": data_url(CLEAN)}}, CLEAN),
        ({"type": "image", "source": {"type": "base64", "data": as_base64(CLEAN)}}, CLEAN),
        ({"type": "image", "base64": base64.encodebytes(saved(CLEAN)).decode()}, CLEAN),
    ],
    ids=lambda value: "",
)
def test_any_form_gives_the_clean_picture(given, expected):
    np.testing.assert_array_equal(read(given), expected.convert("RGB"))


@pytest.mark.parametrize("orientation", range(9))
def test_each_exif_orientation_is_followed(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = saved(CLEAN, exif=exif)
    np.testing.assert_array_equal(read(file), ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


def test_threads_may_share_a_pil_image_that_is_not_loaded_yet():
    picture = noise(1000, 1000)
    shared = Image.open(io.BytesIO(saved(picture, compress_level=1)))
    with ThreadPoolExecutor(4) as threads:
        for pixels in threads.map(read, [shared] * 4):
            assert np.array_equal(pixels, picture)


def test_a_pil_image_whose_file_is_closed_is_refused(tmp_path):
    (tmp_path / "a.png").write_bytes(saved(CLEAN))
    with Image.open(tmp_path / "a.png") as image:
        pass
    with pytest.raises(ArgumentError, match="may have been closed"):
        read(image)


@pytest.mark.parametrize("mode", ["RGB", "CMYK", "L"])
def test_a_jpeg_from_a_path(mode, tmp_path):
    picture = shape("ellipse", "grey", size=32)
    (tmp_path / "a photo.jpg").write_bytes(saved(picture.convert(mode), "JPEG", quality=95))
    assert np.abs(read(tmp_path / "a photo.jpg") - np.asarray(picture, int)).mean() < 2


def test_a_large_image_is_reduced(monkeypatch):
    monkeypatch.setattr(images, "WORKING_PIXELS", 64 * 64)
    for file_format in "JPEG", "PNG":
        assert read(saved(noise(256, 256), file_format)).shape == (64, 64, 3)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (saved(CLEAN)[:-200], "cannot be read"),
        (saved(CLEAN, "JPEG")[:-200], "cannot be read"),
        (b"", "is damaged, or in another format"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "in another format"),
        (b"\0\0\0\x18ftypheic" + bytes(20), "is in HEIC"),
        (png_header(9000, 9000), "9000 x 9000 pixels, and the limit is 80,000,000"),
        (png_header(90000, 90000), "more pixels than the limit"),
        ("data:image/png,abc", "without base64"),
        ("data:image/png;base64,a", "not valid base64"),
        ("https://pictures.example/a.png", "fetches no URL"),
        ({"type": "image", "base64": data_url(CLEAN)}, "start of a data URL"),
        ("missing.png", "no such file"),
        (".", "not a regular file"),
        (5, "must be a PIL image"),
        ({"type": "image"}, "has no content"),
        ({"type": "image", "source": {"type": "file"}}, "source of the type 'file'"),
    ],
    ids=lambda value: "",
)
def test_a_bad_image_is_refused_with_its_cause(given, words):
    with pytest.raises(ArgumentError, match=f"^Image 1 .*{words}"):
        read(given)


def test_the_limits_of_a_request(monkeypatch):
    part = {"type": "image", "image": png_header(8000, 8000)}
    with pytest.raises(ArgumentError, match="101 images"):
        next(open_images([part] * 101, opens_files=False))
    with pytest.raises(ArgumentError, match="pixels together"):
        next(open_images([part] * 30, opens_files=False))
    monkeypatch.setattr(images, "MAX_BYTES", 100)
    for given in saved(CLEAN), data_url(CLEAN):
        with pytest.raises(ArgumentError, match="bytes, and the limit is 100"):
            read(given)


@pytest.mark.parametrize("case", ["idefics3", "qwen3_vl", "gemma3", "gemma4-large"])
@pytest.mark.parametrize("size", [(1, 1), (3, 3), (4, 3000), (60000, 90)])
def test_a_single_pixel_and_a_very_long_image(case, size, tokenizer_of):
    crops = tokenizer_of(case).encode([user(Image.new("RGB", size, (200, 0, 0)))]).crops
    assert min(crops[0].pixels) < 250  # Not all of it is the white that may widen it.


def test_a_file_is_decoded_once_for_each_salt(tiny, tmp_path, monkeypatch):
    decoded = []
    as_rgb = images._as_rgb
    monkeypatch.setattr(images, "_as_rgb", lambda image: decoded.append(image) or as_rgb(image))
    path = tmp_path / "screen.png"
    path.write_bytes(saved(CLEAN))
    with Generator(tiny("qwen3_vl").engine, "cpu") as generator:
        (first,) = generator.encode([user(path)]).crops
        again = generator.encode([user("Later:", saved(CLEAN), path)]).crops
        assert [crop.digest for crop in again] == [first.digest] * 2
        assert first.start < again[0].start < again[1].start
        assert len(decoded) == 1

        generator.chat([user(path)], cache_salt="another user", max_new_tokens=1)
        assert len(decoded) == 2
        path.write_bytes(saved(GREY))
        assert generator.encode([user(path)]).crops[0].digest != first.digest


def test_images_that_pass_the_context_are_refused(tokenizer_of):
    with pytest.raises(PromptTooLong, match="Up to image 2, the images take 288 tokens"):
        tokenizer_of(max_context=200).encode([user(noise(96, 96), noise(96, 96), noise(9, 9))])


@pytest.mark.parametrize("case", ["idefics3", "gemma3"])
def test_the_prompt_is_that_of_transformers_processor(case, tokenizer_of):
    tokenizer = checkpoints.tokenizer(case)
    if case == "gemma3":
        names = {"boi_token": "<start>", "eoi_token": "<end>", "image_token": "<image>"}
        tokenizer = type(tokenizer)(
            tokenizer_object=tokenizer.backend_tokenizer, extra_special_tokens=names
        )
        processor = transformers.Gemma3Processor(
            checkpoints.image_processor(case), tokenizer, image_seq_length=36
        )
    else:
        processor = transformers.Idefics3Processor(
            checkpoints.image_processor(case), tokenizer, image_seq_len=16
        )
    messages = [user(CLEAN, "and\n", noise(20, 90), "?")]
    text = checkpoints.tokenizer(case).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    expected = processor(images=[[CLEAN, noise(20, 90)]], text=[text])["input_ids"][0]
    assert tokenizer_of(case).encode(messages) == list(expected)


@pytest.mark.parametrize("case", ["idefics3", "qwen3_vl", "gemma3", "gemma4-large"])
def test_text_that_spells_a_marker_stays_text(case, tokenizer_of):
    tokenizer = tokenizer_of(case)
    markers = "<start><image><end>"
    spelled = tokenizer.encode([user(markers, CLEAN)])
    plain = tokenizer.encode([user("x" * len(markers), CLEAN)])
    assert markers in tokenizer.decode(spelled)
    assert spelled.crops == plain.crops
    assert spelled.count(checkpoints.IMAGE) == plain.count(checkpoints.IMAGE)


def test_a_template_without_parts_and_a_tools_result(tokenizer_of):
    template = "{% for m in messages %}<|im_start|>{{ m.role + ':' + m.content }}{% endfor %}"
    tokenizer = tokenizer_of(template=template)
    tokens = tokenizer.encode([user("a", CLEAN), user(noise(16, 16), "b") | {"role": "tool"}])
    six, four = ("<start>" + "<image>" * count + "<end>" for count in (6, 4))
    assert tokenizer.spell(tokens) == f"<|im_start|>user:a{six}<|im_start|>tool:{four}b"


@pytest.mark.parametrize("knows_images", [True, False])
def test_a_tools_image_goes_where_the_template_puts_it(knows_images, tokenizer_of):
    """As in Gemma 4's templates, a result's text is quoted, and its images follow or are lost."""
    template = (
        "{% for m in messages %}{% if m.content is string %}({{ m.content }}){% else %}"
        "({{ m.content | selectattr('text') | map(attribute='text') | join }})"
        "{% for part in m.content if part.type == 'image' and (m.role == 'user' or KNOWS) %}"
        "<start><image><end>{% endfor %}{% endif %}{% endfor %}"
    )
    tokenizer = tokenizer_of(template=template.replace("KNOWS", str(knows_images)))
    tokens = tokenizer.encode([user("a"), user(CLEAN, "b") | {"role": "tool"}])
    image = "<start>" + "<image>" * 6 + "<end>"
    assert tokenizer.spell(tokens) == (f"(a)(b){image}" if knows_images else f"(a)({image}b)")


def test_a_template_that_takes_only_parts_keeps_every_text(tokenizer_of):
    template = (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'system' %}{{ m.content }}{% else %}"
        "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }}"
        "{% endfor %}{% endif %} {% endfor %}"
    )
    roles = "system", "user", "assistant", "user"
    tokenizer = tokenizer_of(template=template)
    tokens = tokenizer.encode([{"role": role, "content": role[0]} for role in roles])
    assert tokenizer.spell(tokens) == "system:s user:u assistant:a user:u "


def test_where_an_image_may_not_be(tokenizer_of):
    with pytest.raises(ArgumentError, match="role 'system' has an image"):
        tokenizer_of().encode([user(CLEAN) | {"role": "system"}, user("a")])
    with pytest.raises(ArgumentError, match="wrote 0 markers for 1 images"):
        tokenizer_of(template="{{ messages[-1].content }}").encode([user(CLEAN), user("a")])


def test_one_seed_draws_independently_for_different_images(tiny):
    chats = [[user(noise(32, 32, seed), "Hi")] for seed in (1, 2, 1)]
    with Generator(tiny("qwen3_vl").engine, "cpu") as generator:
        # At this temperature the noise alone decides.
        results = generator.generate(chats, temperature=100, seed=0, max_new_tokens=12)
    first, other, again = (np.array(result.token_ids) for result in results)
    assert (first == again).all() and (first == other).sum() < 3
