"""Reads the text files that users hand to a command."""

import re
from pathlib import Path

from engine.errors import ConfigError

# With every code page as a candidate, a short file from Windows is often taken for another.
_ENCODINGS = (
    "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252",
)  # fmt: skip


def read_text(path: Path, max_mib: int = 1) -> str:
    """Returns the text of a file, whichever encoding and line ends its editor gave it."""
    # DOS tools end a file with Ctrl-Z.
    return _decoded(_read_bytes(path, max_mib).removesuffix(b"\x1a"), path)


def read_text_start(path: Path, size_mib: int) -> str:
    return _decoded(_read_start(path, size_mib << 20), path)


def _decoded(data: bytes, path: Path) -> str:
    import chardet  # It is slow to import, and most commands read no file.

    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)
    if not found["encoding"]:
        raise ConfigError(f"{path} is not a text file. Save it as UTF-8")
    # A comment or a title may be in any code page, since nothing reads it.
    return _with_unix_line_ends(data.decode(found["encoding"], errors="replace"))


def read_chat_template(path: Path) -> str:
    """A template must be UTF-8, because one misread character would change every prompt."""
    try:
        return _with_unix_line_ends(_read_bytes(path, max_mib=1).decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"chat_template: {path} is not UTF-8 (see byte {error.start}). Save it as UTF-8"
        ) from None


def _read_start(path: Path, size_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size_bytes)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error


def _read_bytes(path: Path, max_mib: int) -> bytes:
    if len(data := _read_start(path, (max_mib << 20) + 1)) > max_mib << 20:
        raise ConfigError(f"{path} is larger than {max_mib} MiB. Is it the right file?")
    return data


def _with_unix_line_ends(text: str) -> str:
    # Python's csv module writes \r\r\n on Windows, unless the file was opened for it.
    return re.sub(r"\r\r?\n|\r", "\n", text)
