"""A decode worker as a plain process, without Ray."""

from engine.worker import run_as_process
from decode.worker import DecodeWorker

if __name__ == "__main__":
    run_as_process(DecodeWorker)
