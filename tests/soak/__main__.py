import argparse
import json
import sys
import tempfile
from pathlib import Path

from tests.soak import operations, run
from tests.soak.kills import KINDS
from tests.support.models import write_checkpoint

parser = argparse.ArgumentParser(prog="python -m tests.soak")
parser.add_argument(
    "--operations",
    action="store_true",
    help="kill every kind of process on two hosts, and apply five changes. It needs root",
)
parser.add_argument("--transport", choices=["ipc", "zmq", "mooncake"])
parser.add_argument("--requests", type=int, default=2000, help="at least")
parser.add_argument("--faults", type=int, default=28, help="three in four kill or freeze a worker")
parser.add_argument("--rounds", type=int, default=1, help="of kills, with --operations")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
home = Path(tempfile.mkdtemp(prefix="soak-"))
print(f"The logs go to {home}", file=sys.stderr)
model = write_checkpoint(home / "tiny")
if options.operations:
    models = model, operations.write_other_model(home / "second")
    steps = operations.steps_of(KINDS, operations.CHANGES, options.rounds, disturbed=["model"])
    transport = options.transport or "zmq"
    result = operations.soak(models, home, transport, options.requests, steps, options.seed)
    complaints = operations.complaints(result)
else:
    transport = options.transport or "ipc"
    result = run.soak(model, home, transport, options.requests, options.faults, options.seed)
    complaints = run.complaints(result)
print(json.dumps(result, indent=2))
sys.exit(", ".join(complaints) or 0)
