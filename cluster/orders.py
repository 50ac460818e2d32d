"""What `cluster up` tells its supervisor, one JSON line each, on the supervisor's input.

First the Outline, then the Plan, and with `--detach` the word below. Input that ends without it
means that the launcher has gone, and stops the cluster.
"""

DETACH = b"detach\n"
