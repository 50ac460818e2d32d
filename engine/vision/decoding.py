"""Turns an image's file into the pixels that a person would see. It imports no torch.

The router's helper process and the workers decode the same bytes here, so they agree on the size.
"""

import contextlib
import io
import re
from types import MappingProxyType

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from engine.errors import ImageError

MAX_PIXELS = 1 << 26  # A phone's photo of 64 megapixels fits.

# Pillow knows many more formats, and for some of them it would run another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF")
_ADVICE = "Send JPEG, PNG, WebP, GIF, BMP or AVIF"
_SIGNATURE_BYTES = 1024
_BROKEN_HEADER = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|....ftypavi[fs]", re.DOTALL)
_OTHER_FORMATS = MappingProxyType(
    {
        "HEIC": rb"....ftyp(hei[cxms]|hev[cx]|mif1|msf1)",
        "HTML": rb"\s*<(?i:!doctype html|html)",
        "SVG": rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg",
        "PDF": rb"%PDF",
        "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
        "TIFF": rb"II[*+]\0|MM\0[*+]",
        "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
        "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    }
)
# Each of EXIF's orientations leads to what makes the image upright.
_TURNS = MappingProxyType(
    {
        2: Image.Transpose.FLIP_LEFT_RIGHT,
        3: Image.Transpose.ROTATE_180,
        4: Image.Transpose.FLIP_TOP_BOTTOM,
        5: Image.Transpose.TRANSPOSE,
        6: Image.Transpose.ROTATE_270,
        7: Image.Transpose.TRANSVERSE,
        8: Image.Transpose.ROTATE_90,
    }
)


def decode_image(data: bytes) -> Image.Image:
    """Returns the first frame, upright and in RGB, or raises an ImageError."""
    too_large = f"more than the limit of {MAX_PIXELS:,} pixels"
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise ImageError(f"it has {image.width} by {image.height} pixels, {too_large}")
        image.load()
        turn, rgb = _turn_of(image), _in_rgb(image)
    except ImageError:
        raise
    except UnidentifiedImageError as error:
        raise ImageError(_why_unknown(data[:_SIGNATURE_BYTES])) from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ImageError(f"it has {too_large}") from error
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        reason = str(error)[:200] or type(error).__name__
        raise ImageError(f"its file is broken or cut short ({reason})") from error
    # transformers would otherwise find the orientation, and turn the image a second time.
    rgb.info = {}
    return rgb if turn is None else rgb.transpose(turn)


def _why_unknown(start: bytes) -> str:
    if not start:
        return "its file is empty"
    if _BROKEN_HEADER.match(start):
        return "its file is broken or cut short (the header cannot be read)"
    for name, signature in _OTHER_FORMATS.items():
        if re.match(signature, start, re.DOTALL):
            return f"its format is {name}, which is not supported. {_ADVICE}"
    return f"its file is not an image of a supported format. {_ADVICE}"


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    with contextlib.suppress(Exception):  # A viewer also shows a photo whose EXIF block is broken.
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _in_rgb(image: Image.Image) -> Image.Image:
    """The result is a plain image, which keeps neither the file nor its metadata."""
    if image.mode == "I;16":
        image = _in_8_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError, OSError):  # A broken profile is left out.
            profiles = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB") or image
    if not image.has_transparency_data:
        return image.convert("RGB")
    white, rgba = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    white.paste(rgba, mask=rgba)
    return white


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips the values at 255, which makes nearly every pixel white."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)
