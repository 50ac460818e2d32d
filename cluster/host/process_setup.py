"""What each of a cluster's processes does first."""

import logging
import os
import sys

# Ray runs with a HOME of its own. This variable keeps the real one for our processes.
USERS_HOME_VARIABLE = "KVBATON_USERS_HOME"


def return_home() -> None:
    """Restores the user's HOME, where the model cache is."""
    if home := os.environ.get(USERS_HOME_VARIABLE):
        os.environ["HOME"] = home


def start_logging() -> None:
    line = "%(asctime)s %(levelname)s %(name)s: %(message)s"
    logging.basicConfig(level=logging.INFO, format=line, force=True)


def keep_torch_from_transformers() -> None:
    """Configs and tokenizers need no torch, but transformers imports it if it can.

    That would cost the process seconds and 200 MB.
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
