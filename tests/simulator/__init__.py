"""A whole cluster on virtual time: the real state machines, in stand-in processes, under faults.

python -m tests.simulator --seeds 10000
python -m tests.simulator --seed 7 --trace
"""
