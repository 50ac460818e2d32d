"""Prints the suites' findings and the measured step costs."""

from collections.abc import Sequence

from cluster.bench.output.table import number, print_table
from cluster.bench.results import Finding
from cluster.cli import display
from cluster.sizing.costs import Costs


def show_costs(costs: Costs) -> None:
    display.say(f"\nStep costs of {costs.model} on {costs.hardware}, in ms", "bold")
    for role, worker in (("prefill", costs.prefill), ("decode", costs.decode)):
        steps = ", ".join(f"{size}: {number(1000 * s)}" for size, s in worker.curve.steps_s)
        display.say(f"{role} on {costs.amount(worker.units)}, by tokens in a step: {steps}")
        display.say(f"  and {1e6 * worker.curve.context_s:.3g} a token for each 1,000 before it")
    for name, delay in (("intake", costs.intake), ("transfer", costs.transfer)):
        fixed, more = number(1000 * delay.fixed_s), number(1e6 * delay.token_s)
        display.say(f"{name}: {fixed}, and {more} for each 1,000 tokens")


def show_findings(findings: Sequence[Finding]) -> None:
    for suite in dict.fromkeys(finding.suite for finding in findings):
        rows = [
            [each.figure, number(each.value), each.unit, _verdict(each)]
            for each in findings
            if each.suite == suite
        ]
        print_table(suite, ["figure", "value", "", ""], rows)


def _verdict(finding: Finding) -> str:
    if finding.at_least is not None:
        target, is_met = f"at least {finding.at_least:g}", finding.value >= finding.at_least
    elif finding.at_most is not None:
        target, is_met = f"at most {finding.at_most:g}", finding.value <= finding.at_most
    else:
        return "simulated" if finding.is_simulated else ""
    return f"{target}: {'met' if is_met else 'MISSED'}"
