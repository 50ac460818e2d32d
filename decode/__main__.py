"""A decode worker as a plain process, without Ray."""

from decode.worker import DecodeWorker
from engine.worker import run_as_process

if __name__ == "__main__":
    run_as_process(DecodeWorker)
