"""A prefill worker as a plain process, without Ray."""

from engine.worker import run_as_process
from prefill.worker import PrefillWorker

if __name__ == "__main__":
    run_as_process(PrefillWorker)
