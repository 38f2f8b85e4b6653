import math
from datetime import timedelta

import numpy as np
import pytest

from grpo_guard.faults import Fault
from grpo_guard.records import Action, Finding, Group, Rollout, Round, StepMetrics
from grpo_guard.report.digest import Digest
from grpo_guard.report.markdown import render_report
from grpo_guard.report.plot import trends_png
from grpo_guard.report.series import MAX_BUCKETS, Series
from grpo_guard.report.text import sparkline
from grpo_guard.report.view import build_view
from grpo_guard.store.run_folder import RunInfo, now
from tests.support import HOSTILE, assert_inert


def digest_of(curve, **metrics):
    digest = Digest("topic")
    for step, reward in enumerate(curve, 1):
        digest.add(StepMetrics(step, reward=reward, length=5.0, **metrics))
    return digest


def view_of(digest, **info):
    return build_view(RunInfo("run", now(), info.pop("heartbeat", now()), **info), digest)


@pytest.mark.parametrize(
    ("curve", "title"),
    [
        ([0.5] * 5, "Too early to tell"),
        ([0.5] * 300, "No clear gain in reward"),
        (np.linspace(-3, -2, 300), "Learning"),
        ([*np.linspace(0, 1, 5_000), *[0.1] * 10], "Reward has fallen"),
    ],
)
def test_the_title_follows_the_reward_curve(curve, title):
    noisy = np.array(curve) + np.random.default_rng(0).normal(0, 0.1, len(curve))
    assert view_of(digest_of(noisy.tolist())).title == title


def test_a_run_with_no_signal_needs_a_look():
    view = view_of(digest_of([0.0] * 30, tied_share=1.0, truncated_share=0.9, rewards={"tag": 0.0}))
    assert view.title == "No clear gain in reward, but needs a look"
    assert [word in " ".join(view.look_at) for word in ("100% of groups", "90% of completions", "tag")] == [True] * 3


def test_what_is_unknown_is_a_gap_and_never_zero():
    view = view_of(digest_of([1.0, None, math.inf, 0.0]))
    reward, kl = view.trends[:2]
    assert (reward.line, kl.line, kl.now) == ("█  ▁", "    ", "n/a")
    assert any(item.startswith("KL: the trainer logs none") for item in view.not_checked)


def test_a_silent_run_is_not_responding():
    view = view_of(digest_of([1.0]), heartbeat=now() - timedelta(minutes=5), step=1)
    assert (view.status, view.title) == ("not responding", "Not responding after step 1")


def test_a_series_stays_bounded_and_keeps_its_shape():
    series = Series()
    for step in range(1, 50_001):
        series.add(step, float(step))
    assert len(series.points()) <= MAX_BUCKETS
    assert sparkline(series.coarse(8)) == "▁▂▃▄▅▆▇█"


@pytest.mark.parametrize("reward", [1e308, -1e308, 0.0, None])
def test_extreme_values_still_give_a_report(reward):
    digest = digest_of([reward, 0.0] * 30, kl=reward, entropy=reward)
    assert "## Trends" in render_report(view_of(digest), plot=None, audit_folder="audit")


@pytest.mark.filterwarnings("ignore:Glyph")
def test_users_text_stays_text_wherever_it_appears():
    name = "PWNED $\\bad{$ " + HOSTILE
    digest = digest_of([0.0] * 30, rewards={name: 0.0, "_other": 1.0}, kl=0.0)
    digest.add(Round(1, 1, "train", (Group((Rollout(1.0),), columns={"topic": HOSTILE}),)))
    digest.add(Finding("kind", "warning", 1, 1, HOSTILE, HOSTILE))
    digest.add(Action("stop", 1, HOSTILE))
    view = view_of(digest, status="crashed", reason=HOSTILE, faults=(Fault(HOSTILE, HOSTILE),), notes=(HOSTILE,))
    assert_inert(render_report(view, plot=None, audit_folder="audit"))
    assert trends_png(digest, 0.1).startswith(b"\x89PNG")
