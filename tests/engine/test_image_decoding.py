"""Files as phones and programs save them become the pixels that a person sees."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from engine.errors import ImageError
from engine.vision.decoding import decode_image
from tests.support.vision import picture

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF")
WHITE, RED = (255, 255, 255), (255, 0, 0)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def two_pixels(mode, first, second):
    image = Image.new(mode, (2, 1), first)
    image.putpixel((1, 0), second)
    return image


def pixels(data):
    return [tuple(each) for each in np.asarray(decode_image(data)).reshape(-1, 3).tolist()]


def claiming(width, height):
    """Returns a small PNG file whose header gives that size."""
    data = picture(0)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def grey_cmyk_profile():
    """In this ICC profile, every mixture without black ink is a middle grey."""
    identity, ramp = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16)), bytes(range(256))
    colours = bytes([128, 128, 128, 0, 128, 128]) * 8  # Each is in Lab, without and with black.
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + colours + ramp * 3
    head = struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab " + bytes(12)
    head = (head + b"acsp").ljust(68, b"\0") + struct.pack(">3i", 63190, 65536, 54061)
    return head.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("format", FORMATS)
def test_an_ordinary_file_gives_the_pixels_that_transformers_gets(format):
    data = picture(1, format=format)
    assert decode_image(data).tobytes() == opened(data).convert("RGB").tobytes()


@pytest.mark.parametrize("format", ["GIF", "MPO", "WEBP", "PNG"])
def test_of_several_frames_the_first_is_taken(format):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    data = saved(first, format, save_all=True, append_images=[second])
    assert np.allclose(pixels(data), RED, atol=4)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_a_photo_is_turned_upright_once(format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        image = decode_image(data := saved(opened(picture(2)), format, exif=exif))
        assert image.size == ((56, 40) if orientation < 5 else (40, 56))
        assert image.tobytes() == ImageOps.exif_transpose(opened(data)).tobytes()
        assert not image.getexif()


@pytest.mark.filterwarnings("ignore:.*(EXIF|Read)")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("block", [b"junk", b"II*\0\x08\0\0\0\xff\xff\x12\x01"])
def test_a_broken_exif_block_is_ignored(format, block):
    data = saved(opened(picture(2)), format, exif=b"Exif\0\0" + block)
    assert decode_image(data).size == (56, 40)


def test_what_is_transparent_lies_on_white():
    rgba = two_pixels("RGBA", (0, 0, 0, 0), (0, 0, 0, 128))
    assert pixels(saved(rgba)) == pixels(saved(rgba, "WEBP", lossless=True)) == [WHITE, (127,) * 3]
    assert pixels(saved(two_pixels("LA", (0, 0), (9, 255)))) == [WHITE, (9, 9, 9)]
    assert pixels(saved(two_pixels("RGB", 0, RED), transparency=(0, 0, 0))) == [WHITE, RED]
    (palette := two_pixels("P", 0, 1)).putpalette([0, 0, 0, *RED])
    for format in ("PNG", "GIF"):
        assert pixels(saved(palette, format, transparency=0)) == [WHITE, RED]


def test_16_bit_grey_keeps_its_shades():
    image = two_pixels("I;16", 0x1000, 0x8080)
    assert pixels(saved(image)) == [(16,) * 3, (128,) * 3]
    assert pixels(saved(image, transparency=0x1000)) == [WHITE, (128,) * 3]


def test_cmyk_follows_its_profile_if_it_has_a_sound_one():
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    for profile, colour in ((None, RED), (b"junk", RED), (grey_cmyk_profile(), (119,) * 3)):
        assert np.allclose(pixels(saved(red, "JPEG", icc_profile=profile)), colour, atol=3)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "is empty"),
        (b"Hello", "not an image of a supported format"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b'<?xml version="1.0"?>\n<svg xmlns="a"/>', "SVG"),
        (b"%PDF-1.7", "PDF"),
        (b"<!DOCTYPE html><html><svg/>", "HTML"),
        (picture(0, format="EPS"), "PostScript"),
        (picture(0, format="TIFF"), "TIFF"),
        (picture(0)[:20], "broken or cut short"),
        (claiming(9000, 8000), "9000 by 8000 pixels, more than the limit"),
        (claiming(10_000, 10_000), "more than the limit"),
        (claiming(60_000, 60_000), "more than the limit"),
        (claiming(8160, 6144), "broken or cut short"),  # A 50-megapixel photo is not too large.
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause(data, reason):
    with pytest.raises(ImageError, match=reason):
        decode_image(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_is_decoded_or_refused(format):
    data, rng = picture(3, format=format), random.Random(format)
    with pytest.raises(ImageError, match="broken or cut short"):
        decode_image(data[: len(data) * 3 // 4])
    for _ in range(30):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            assert decode_image(bytes(damaged)).mode == "RGB"
        except ImageError as error:
            assert str(error).startswith("it")
