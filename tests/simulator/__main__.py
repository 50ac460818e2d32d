"""Runs many seeds and prints their totals, or replays one."""

import argparse
import logging
import sys
import time
import traceback
from collections import Counter

from tests.simulator.run import SeedFailed, run_seed


def main():
    parser = argparse.ArgumentParser("python -m tests.simulator", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1, help="how many to run")
    parser.add_argument("--trace", action="store_true", help="print every message and fault")
    options = parser.parse_args()
    if options.trace:
        logging.basicConfig(level=logging.INFO, stream=sys.stdout, format=f"{'':10}%(message)s")

    totals, failures, started = Counter(), 0, time.process_time()
    for seed in range(options.seed, options.seed + options.seeds):
        try:
            totals += run_seed(seed, print if options.trace else None)
        except SeedFailed as failure:
            failures += 1
            if options.trace:
                traceback.print_exception(failure.__cause__, file=sys.stdout)
            print(failure, flush=True)
    for group in sorted({group for group, _ in totals}):
        counts = {name: count for (kind, name), count in totals.most_common() if kind == group}
        print(f"{group}: {sum(counts.values())}")
        print(*(f"{count:10} {name}" for name, count in counts.items()), sep="\n")
    print(f"{options.seeds} seeds, {failures} failed")
    print(f"{time.process_time() - started:.1f} s of CPU", file=sys.stderr)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
