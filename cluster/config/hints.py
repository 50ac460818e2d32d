"""Explains an unknown key: a typo, or a key in the wrong section."""

import difflib
from collections.abc import Sequence


def explain_unknown(key: str, section: str, known: Sequence[str]) -> str:
    """`known` holds every dotted key that exists."""
    if homes := [path.rpartition(".")[0] for path in known if path.rpartition(".")[2] == key]:
        places = " or ".join(f"under `{home}:`" if home else "at the top level" for home in homes)
        return f"unknown key here. It belongs {places}"
    siblings = [
        name for home, _, name in (path.rpartition(".") for path in known) if home == section
    ]
    if close := difflib.get_close_matches(key, siblings, 1):
        return f"unknown key. Did you mean `{close[0]}`?"
    return f"unknown key. The keys here are: {', '.join(siblings)}"
