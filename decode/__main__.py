"""A decode worker as a plain process, without Ray."""

from decode.follower import start_rank
from engine.worker.leader import run_as_process

if __name__ == "__main__":
    run_as_process(start_rank)
