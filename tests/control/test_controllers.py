import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_guard.control.controllers import Band, GridPI, LogPI, Proportional

START = (0.05, 0.1, 0.001, 10.0)  # beta, target, bounds


def after(controller, kls):
    for kl in kls:
        controller = controller.step(kl)
    return controller


@pytest.mark.parametrize("kind", [Band, Proportional, LogPI, GridPI])
@given(st.lists(st.tuples(st.floats(allow_nan=False), st.integers(1, 10_000)), max_size=40))
def test_beta_stays_within_its_bounds(kind, observations):
    controller = kind(*START)
    for kl, elapsed in observations:
        controller = controller.step(kl, elapsed)
        assert 0.001 <= controller.beta <= 10


def test_the_proportional_rule_is_zieglers():
    rule = Proportional(*START, gain=0.1)
    assert [rule.step(kl).beta / 0.05 for kl in (0.11, 5.0, 0.0)] == pytest.approx([1.01, 1.02, 0.98])


def test_beta_is_left_alone_while_kl_climbs_from_zero():
    assert after(LogPI(*START), [0.0] * 200 + [0.001 * 1.05**step for step in range(80)]).beta == 0.05


def test_a_kl_that_stalls_under_its_target_lowers_beta():
    assert after(LogPI(*START), [0.01] * 60).beta < 0.01


def test_a_millionfold_spike_leaves_hardly_a_trace():
    assert after(LogPI(*START), [0.1] * 10 + [1e7] + [0.1] * 10).beta == pytest.approx(0.05, rel=0.06)


@pytest.mark.parametrize(("stuck", "bound", "freed"), [(5.0, 10.0, 0.08), (0.01, 0.001, 0.12)])
def test_nothing_winds_up_at_a_bound(stuck, bound, freed):
    controller = after(LogPI(*START), [stuck] * 2_000)
    assert controller.beta == bound
    assert abs(math.log(controller.step(freed).beta / bound)) > 0.5


@pytest.mark.parametrize("logging_steps", [1, 10, 50])
@pytest.mark.parametrize("lag", [5, 100])
@pytest.mark.parametrize("kind", [LogPI, GridPI])
def test_a_simulated_run_settles_on_target_at_any_logging_steps(kind, logging_steps, lag):
    rng, controller, kl, seen = np.random.default_rng(0), kind(*START), 1e-4, []
    for step in range(1, 4_001):
        kl += (0.03 / controller.beta - kl) / lag
        seen.append(kl * rng.lognormal(0, 0.2))
        if step % logging_steps == 0:
            controller = controller.step(float(np.mean(seen[-logging_steps:])), logging_steps)
    late = np.median(np.reshape(seen[2_000:], (-1, 10)), axis=1)
    assert np.mean((late > 0.1 / 1.5) & (late < 0.1 * 1.5)) > 0.9


def betas(controller, kls):
    return [(controller := controller.step(kl)).beta for kl in kls]


@given(st.lists(st.floats(-1, 100), max_size=200))
def test_on_the_grid_beta_is_the_first_times_a_power_of_three_or_a_bound(kls):
    assert set(betas(GridPI(*START), kls)) <= {0.001, 10.0, *(0.05 * 3.0**place for place in range(-3, 5))}


def test_on_the_grid_beta_is_on_average_what_the_rule_wants():
    kls = [0.1] + [0.13] * 20 + [0.1] * 400
    rounded, exact = betas(GridPI(*START), kls)[-300:], betas(LogPI(*START), kls)[-1]
    assert set(rounded) == {0.05, 0.05 * 3}
    assert math.exp(np.mean(np.log(rounded))) == pytest.approx(exact, rel=0.01)


def test_noise_around_the_target_brings_no_new_values_after_the_first_few():
    rng, controller, kl, used = np.random.default_rng(0), GridPI(*START), 1e-4, []
    for _ in range(3_000):
        kl += (0.03 / controller.beta - kl) / 30
        controller = controller.step(kl * rng.lognormal(0, 0.2))
        used.append(controller.beta)
    assert set(used) == set(used[:200])
    assert len(set(used)) <= 6
