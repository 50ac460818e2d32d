import pytest

from cluster.sizing.costs import Costs, WorkerCosts
from engine.scheduling.step_time import LinearTime, StepCurve


@pytest.fixture
def costs():
    """1 ms for each prefilled token, and 10 ms for a decode step, with 1 ms more for each row."""
    return Costs(
        model="tiny",
        hardware="paper",
        unit="core",
        max_model_len=4096,
        reuses_prefixes=True,
        prefill=WorkerCosts(1, 400, 16, 16, 64, StepCurve(((1, 0.001), (64, 0.064)))),
        decode=WorkerCosts(1, 800, 16, 16, 64, StepCurve(((1, 0.010), (11, 0.020)))),
        intake=LinearTime(0.005, 0),
        transfer=LinearTime(0.002, 0),
    )
