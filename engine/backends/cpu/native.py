"""Tells whether the native kernels can run here, and on which instruction set, without torch."""

import importlib
import os
from pathlib import Path

from engine.errors import ConfigError

ISA_VARIABLE = "KVBATON_CPU_ISA"


def missing_reason() -> str | None:
    """Returns why the kernels cannot be used, with the fix, or None if they can."""
    try:
        importlib.import_module("engine.backends.cpu._kernels")
    except ImportError as error:
        note = Path(__file__).with_name("build_error.txt")
        cause = note.read_text(encoding="utf-8") if note.is_file() else error
        return (
            f"the native CPU kernels were not built at install ({cause})."
            " Install a C++ compiler and Python's headers, then reinstall kvbaton"
        )
    return None


def choose_instruction_set() -> str:
    from engine.backends.cpu import _kernels

    usable = _kernels.instruction_sets()
    wanted = os.environ.get(ISA_VARIABLE) or usable[0]
    if wanted not in usable:
        raise ConfigError(
            f"{ISA_VARIABLE}: this CPU cannot run {wanted!r}. Use one of: {', '.join(usable)}"
        )
    return wanted
