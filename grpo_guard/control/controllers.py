"""Rules that choose beta from the measured KL. Each is a pure step from state and input to new state.

With `r` as the measured KL over the target, after each step:

- "band" doubles beta if `r > 1.5`, and halves it if `r < 1 / 1.5`.
- "proportional" multiplies beta by `1 + 0.25 * clip(r - 1, -0.2, 0.2)`.
- "pi" takes `e = clip(log r, -1, 1)`. To log beta it adds `2 * (change in e)`, and `0.05 * e` under the target or `0.12
  * min(e, log 1.5)` over it. It leaves beta alone while KL climbs from zero: it starts when KL passes half the target,
  or has reached 1% of it and then not doubled for 20 steps. Its beta is jumpy from step to step by design.

They hold the typical step's KL. The estimator is heavy-tailed, so a mean over many steps reads higher.
"""

import math
from dataclasses import dataclass, replace
from typing import Protocol


class Controller(Protocol):
    """The state of a rule that chooses beta."""

    @property
    def beta(self) -> float: ...

    def step(self, kl: float, elapsed: int = 1) -> "Controller":
        """The state after seeing `kl` (never NaN), the mean over the last `elapsed` optimizer steps."""


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@dataclass(frozen=True)
class _Bounded:
    beta: float
    target: float
    min_beta: float
    max_beta: float

    def _scaled(self, factor: float) -> float:
        return _clip(self.beta * factor, self.min_beta, self.max_beta)


@dataclass(frozen=True)
class Band(_Bounded):
    """Multiplies beta whenever KL is outside a band around the target."""

    low_factor: float = 1.5
    high_factor: float = 1.5
    up: float = 2.0
    down: float = 0.5

    def step(self, kl: float, elapsed: int = 1) -> "Band":
        if kl > self.target * self.high_factor:
            return replace(self, beta=min(self.beta * self.up, self.max_beta))
        if kl < self.target / self.low_factor:
            return replace(self, beta=max(self.beta * self.down, self.min_beta))
        return self


# A sparse log says little about each step in it, and one large move on it would overshoot.
MAX_ELAPSED = 10


@dataclass(frozen=True)
class Proportional(_Bounded):
    """The rule of Ziegler et al. (2019). verl and OpenRLHF write its gain as samples a step over a horizon."""

    gain: float = 0.25

    def step(self, kl: float, elapsed: int = 1) -> "Proportional":
        error = _clip(kl / self.target - 1, -0.2, 0.2)
        return replace(self, beta=self._scaled((1 + self.gain * error) ** min(elapsed, MAX_ELAPSED)))


# KL starts at zero and climbs by itself. Lowering beta during that climb only buys an overshoot, so steering
# starts when KL nears the target, or when it has not doubled for this many steps.
CLIMB_PATIENCE = 20
# So far under the target the penalty is too small to be what holds KL down.
NEGLIGIBLE = 0.01
# A spike passes through the proportional term, and stays in the integral. So there its error is cut to this.
MAX_INTEGRATED_ERROR = math.log(1.5)


@dataclass(frozen=True)
class LogPI(_Bounded):
    """A proportional-integral rule from log KL to log beta.

    The error is clipped, so a millionfold spike weighs no more than a threefold one.
    The only integrator is beta itself, which is clipped, so nothing winds up at a bound.
    """

    kp: float = 2.0
    # A run that learns needs ever more beta, and a beta that has sunk too low to act is slow to come back.
    ki: float = 0.05  # while KL is under the target
    ki_above: float = 0.12
    max_integrated_error: float = MAX_INTEGRATED_ERROR
    smoothing: float = 1.0  # the weight of the newest error; less adds a lag, which costs more than noise does
    error: float | None = None  # None until steering starts
    climb_mark: float = 0.0
    climb_wait: int = 0

    def step(self, kl: float, elapsed: int = 1) -> "LogPI":
        elapsed = min(elapsed, MAX_ELAPSED)
        measured = math.log(_clip(kl / self.target, 1 / math.e, math.e))
        if self.error is None:
            return self._climb(kl, elapsed, measured)
        error = self.error + (1 - (1 - self.smoothing) ** elapsed) * (measured - self.error)
        # A beta that is held for longer has longer to act, so it takes a smaller push.
        push = self.kp / math.sqrt(elapsed) * (error - self.error)
        integral = self.ki * elapsed * error
        if error > 0:
            integral = self.ki_above * elapsed * min(error, self.max_integrated_error)
        return replace(self, error=error)._moved(math.exp(push + integral), elapsed)

    def _moved(self, factor: float, elapsed: int) -> "LogPI":
        return replace(self, beta=self._scaled(factor))

    def _climb(self, kl: float, elapsed: int, measured: float) -> "LogPI":
        if kl > self.target / 2 or self.climb_wait >= CLIMB_PATIENCE:
            return replace(self, error=min(measured, 0.0))
        if kl < self.target * NEGLIGIBLE:
            return self
        if kl > 2 * self.climb_mark:
            return replace(self, climb_mark=kl, climb_wait=0)
        return replace(self, climb_wait=self.climb_wait + elapsed)


# Unsloth compiles its loss anew for each value of beta, which takes seconds. So beta keeps to powers of this.
GRID_FACTOR = 3.0
# A value that is new to the run is taken only once rounding to the known ones has lost this many places on the grid.
GRID_HYSTERESIS = 1.5


@dataclass(frozen=True)
class GridPI(LogPI):
    """The same rule, with beta rounded to a few values: the first beta times a power of GRID_FACTOR, or a bound.

    What one step's rounding loses goes into the next, so over a few steps beta is on average what the rule wants.
    The optimizer's momentum smooths out the rest. A beta that is held for several steps is not rounded.
    """

    origin: float | None = None  # the beta at place 0 of the grid; None until steering starts
    wanted: float | None = None  # beta before rounding
    owed: float = 0.0  # what rounding has lost so far, in places
    lowest: int = 0  # the places in use
    highest: int = 0

    def _moved(self, factor: float, elapsed: int) -> "GridPI":
        origin = self.origin or self.beta
        wanted = _clip((self.wanted or self.beta) * factor, self.min_beta, self.max_beta)
        state = replace(self, origin=origin, wanted=wanted)
        if elapsed > 1 or wanted in (self.min_beta, self.max_beta):
            return replace(state, beta=wanted, owed=0.0)

        exact = math.log(wanted / origin, GRID_FACTOR) + self.owed
        place = min(max(round(exact), self.lowest), self.highest)
        owed = exact - place
        if abs(owed) > GRID_HYSTERESIS:
            place += 1 if owed > 0 else -1
            owed = 0.0
        beta = _clip(origin * GRID_FACTOR**place, self.min_beta, self.max_beta)
        return replace(state, beta=beta, owed=owed, lowest=min(self.lowest, place), highest=max(self.highest, place))
