"""A prefill worker as a plain process, without Ray."""

from engine.worker.leader import run_as_process
from prefill.follower import start_rank

if __name__ == "__main__":
    run_as_process(start_rank)
