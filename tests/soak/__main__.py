import argparse
import json
import sys
import tempfile
from pathlib import Path

from tests.soak.run import complaints, soak
from tests.support.models import write_checkpoint

parser = argparse.ArgumentParser(prog="python -m tests.soak")
parser.add_argument("--transport", choices=["ipc", "zmq", "mooncake"], default="ipc")
parser.add_argument("--requests", type=int, default=2000, help="at least")
parser.add_argument("--faults", type=int, default=28, help="three in four kill or freeze a worker")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
home = Path(tempfile.mkdtemp(prefix="soak-"))
print(f"The logs go to {home}", file=sys.stderr)
result = soak(write_checkpoint(home / "tiny"), home, **vars(options))
print(json.dumps(result, indent=2))
sys.exit(", ".join(complaints(result)) or 0)
