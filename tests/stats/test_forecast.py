import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_guard.stats.forecast import Forecast, describe_forecast, forecast
from tests.manual.support import page
from tests.support import python, shared


def curve(seed, steps=400, time_constant=120):
    noise = np.random.default_rng(seed).normal(0, 0.1, steps)
    return [(step, 1 - math.exp(-step / time_constant) + noise[step - 1]) for step in range(1, steps + 1)]


def test_on_a_rising_curve_it_beats_staying_put_and_its_band_holds():
    errors, held = [], []
    for seed in range(100):
        points = curve(seed)
        values = [value for _, value in points]
        result, final = forecast(points[:200], 400), np.mean(values[-40:])
        if result is None:
            continue
        errors.append((abs(result.value - final), abs(np.mean(values[180:200]) - final)))
        held.append(result.low <= final <= result.high)
    ours, staying = np.mean(errors, axis=0)
    assert len(held) >= 95
    assert ours < staying
    assert np.mean(held) >= 0.85


def test_it_stays_within_bounds_that_the_curve_has_kept():
    points = [(step, min(value + 0.1, 1.0)) for step, value in curve(0, time_constant=60)[:200]]
    assert forecast(points, 400).high > 1
    assert forecast(points, 400, (0, 1)).high == 1
    assert forecast(points, 400, (0, 0.5)) == forecast(points, 400)


def test_a_falling_or_negative_metric_is_the_mirror_image():
    points = curve(0)[:200]
    up, down = forecast(points, 400), forecast([(step, -5 - value) for step, value in points], 400)
    assert (down.value, down.low, down.high) == pytest.approx((-5 - up.value, -5 - up.high, -5 - up.low))


@pytest.mark.parametrize(
    ("points", "last_step"),
    [
        ([], 400),
        (curve(0)[:200:20], 400),
        (curve(0)[:100], 400),
        (curve(0)[:390], 400),
        (curve(0)[:200], None),
        ([*curve(0)[:200], (201, math.nan)], 400),
        ([*curve(0)[:200], *((step, 0.0) for step in range(201, 206))], 400),
        ([(step, 0.0) for step in range(1, 200)], 400),
    ],
    ids=["empty", "few", "early", "all but over", "no plan", "not finite", "collapsed", "constant"],
)
def test_there_is_no_forecast_where_the_data_does_not_support_one(points, last_step):
    assert forecast(curve(0)[:200], 400) is not None
    assert forecast(points, last_step) is None


@pytest.mark.filterwarnings("error")
@given(st.lists(st.none() | st.floats(), max_size=20), st.integers(0, 200), st.sampled_from([1e-200, 1e-9, 1, 1e90]))
def test_any_values_give_a_finite_band_or_none(odd, place, scale):
    values = [value * scale for _, value in curve(1)[:200]]
    values[place:place] = odd
    if result := forecast(enumerate(values, 1), 400):
        assert -math.inf < result.low <= result.value <= result.high < math.inf
        assert len(describe_forecast(result)) < 130


def test_the_sentence_claims_no_more_digits_than_the_band():
    sentence = "If nothing breaks, reward should end near 0.81 at step 2,000 (likely 0.70 to 0.93)."
    assert describe_forecast(Forecast(2000, 0.81234, 0.69876, 0.92592)) == sentence
    assert "near 1002.1 at step 9 (likely 1001.0 to 1003.3)" in describe_forecast(Forecast(9, 1002.14, 1001, 1003.28))


def test_the_published_backtest_is_what_the_benchmark_prints():
    result = python("-m", "benchmarks.forecast", shared("public-runs"))
    assert result.returncode == 0, result.stderr
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in result.stdout.splitlines()]
    text = " ".join(page("evidence.md").split())

    for name, label in (("reward, all four", "all, **seen**"), ("reward, unseen repositories", "half, **held out**")):
        ((_, shown, error, _, staying, _, in_band),) = [row for row in rows if row[:1] == [name]]
        assert f"{label} | {shown} | {error} | {staying} | {in_band} |" in text
    for patience in ("10", "50"):
        (too_early,) = [row[3] for row in rows if row[:3] == ["1", patience, patience]]
        assert f"patience of {patience} stops {too_early}" in text


def test_it_loads_no_training_library():
    code = "import sys, grpo_guard.stats.forecast; print({'torch', 'transformers', 'scipy'} & set(sys.modules))"
    assert python("-c", code).stdout.strip() == "set()"
