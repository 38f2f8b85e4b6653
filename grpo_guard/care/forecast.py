"""Where a metric will stand at the end of a run."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Forecast:
    step: int
    value: float
    low: float
    high: float


def forecast(points: Iterable[tuple[float, float | None]], last_step: int | None) -> Forecast | None:
    return None


def describe_forecast(result: Forecast, metric: str = "reward") -> str:
    return f"At step {result.step}, {metric} is likely to be between {result.low:.3g} and {result.high:.3g}."
