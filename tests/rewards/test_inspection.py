import random
import re
from functools import partial

import numpy as np

from grpo_guard.rewards.inspection import constants_of, state_restored

PATTERN = re.compile("x+")
CALLS = 0


def helper(text):
    """Not a constant."""
    return PATTERN.match(text) or "from the helper" in text


def counting(completions, mark="default", **kwargs):
    global CALLS
    CALLS += 1
    return [helper(text) or text in ("one", "two") for text in completions]


class Remembering:
    def __init__(self):
        self.seen, self.best = {}, 0
        self.generators = (random.Random(0), np.random.default_rng(0))

    def __call__(self, completions, **kwargs):
        self.best += 1
        self.seen[completions[0]] = self.seen.get(completions[0], 0) + 1
        return [self.best, len(self.seen), *(generator.random() for generator in self.generators)]


def test_constants_are_found_through_helpers_partials_and_globals():
    found = constants_of(partial(counting, mark="given"))
    assert {"given", "default", "one", "two", "from the helper", PATTERN} <= set(found)
    assert "Not a constant." not in found


def test_a_functions_memory_is_put_back_and_its_log_is_left():
    log = []

    def logging(completions, **kwargs):
        log.append(completions)

    used, fresh = Remembering(), Remembering()
    with state_restored([used, counting, logging]):
        for function in (used, counting, logging):
            function(["a"])
    assert (used(["b"]), CALLS, log) == (fresh(["b"]), 0, [["a"]])
