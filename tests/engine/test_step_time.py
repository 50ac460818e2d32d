import random

import pytest

from engine.scheduling.step_time import LeastSquaresFit, LinearTime, MedianFit, StepCurve


def test_least_squares_tells_the_fixed_time_from_the_tokens_and_follows_a_change():
    fit, chance = LeastSquaresFit(400, 0.001, is_mostly_fixed=False), random.Random(0)
    for fixed_s, token_s in [(0.01, 0.002), (0.02, 0.001)]:
        for size in chance.choices([3, 40, 128, 128, 128], k=3000):
            fit.add(size, (fixed_s + token_s * size) * chance.uniform(0.95, 1.05))
        assert (fit.model.fixed_s, fit.model.token_s) == pytest.approx((fixed_s, token_s), rel=0.05)


@pytest.mark.parametrize(("is_mostly_fixed", "doubled_s"), [(True, 0.02), (False, 0.04)])
def test_steps_of_one_size_give_their_time_to_the_named_part(is_mostly_fixed, doubled_s):
    fit = LeastSquaresFit(400, 0.0, is_mostly_fixed)
    for _ in range(5):
        fit.add(8, 0.02)
    assert fit.model.at(16) == pytest.approx(doubled_s)


def test_the_median_ignores_one_slow_step_and_the_overhead_of_small_ones():
    fit = MedianFit(memory_steps=9)
    for tokens, elapsed_s in [(100, 0.1), (100, 5.0), (100, 0.1), *[(1, 0.01)] * 6]:
        fit.add(tokens, elapsed_s)
    assert fit.model.at(50) == pytest.approx(0.05)


def test_a_line_and_the_curve_through_it_give_a_chunked_prompt_the_same_time():
    line = LinearTime(0.01, 0.001)
    curve = StepCurve(((1, 0.011), (64, 0.074)))
    assert line.prompt_s(150, 64) == pytest.approx(0.18) == curve.prompt_s(150, 64)
    assert 150 <= line.tokens_within(0.18, 64) < 160


def test_a_curve_charges_each_chunk_for_the_tokens_before_it():
    curve = StepCurve(((64, 0.064),), context_s=1e-5)
    assert curve.prompt_s(128, 64) == pytest.approx(0.128 + 1e-5 * 64 * 64)
