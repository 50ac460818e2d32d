"""What runs inside each process of a plain cluster. It imports neither torch nor the tests."""

import gc
import os
import pkgutil
import threading

from cluster.host.process_setup import keep_torch_from_transformers, start_logging

ENTRY_POINTS = {
    "router": "router.server:Router",
    "dispatcher": "router.dispatcher_server:DispatcherServer",
    "prefill": "prefill.__main__:start_rank",
    "decode": "decode.__main__:start_rank",
}


def serve(role, arguments, log_path, parent):
    """Loads the service, says so, and then answers the parent's calls until the parent has gone."""
    log_file = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log_file, stream)
    start_logging()
    gc.disable()  # As in production, where it shortens the imports.
    if role in ("router", "dispatcher"):
        keep_torch_from_transformers()
    service = pkgutil.resolve_name(ENTRY_POINTS[role])(*arguments)
    gc.freeze()
    gc.enable()
    parent.send("loaded")
    threading.Thread(target=_answer_calls, args=(service, parent), daemon=True).start()
    service.serve()


def _answer_calls(service, parent):
    while True:
        try:
            method, arguments = parent.recv()
        except EOFError:
            os._exit(0)
        member = getattr(service, method)
        parent.send(member(*arguments) if callable(member) else member)
