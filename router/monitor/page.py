"""Builds /dashboard as one document, whose security policy lets it load and run nothing else."""

import base64
import functools
import hashlib
from importlib import resources

_SCRIPTS = ("draw.js", "charts.js", "flow.js", "timeline.js", "main.js")


@functools.cache
def dashboard_page() -> tuple[str, dict[str, str]]:
    """Returns the HTML and its headers."""
    folder = resources.files("router.monitor") / "static"
    style = (folder / "page.css").read_text("utf-8")
    script = "\n".join(
        ['"use strict";', *((folder / name).read_text("utf-8") for name in _SCRIPTS)]
    )
    html = (folder / "page.html").read_text("utf-8")
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    policy = (
        f"default-src 'none'; connect-src 'self'; img-src data:; style-src {_digest(style)};"
        f" script-src {_digest(script)}; base-uri 'none'"
    )
    return html, {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"}


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
