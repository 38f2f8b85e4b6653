"""Validates a user's `detectors` and `stop_on` settings, and applies the first: tuning, muting and additions."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, is_dataclass

from grpo_guard._core.validation import require_number
from grpo_guard.detect.detector import KL, Detector
from grpo_guard.detect.kinds import HACKING
from grpo_guard.detect.registry import DETECTORS, KINDS
from grpo_guard.records import StepMetrics

# By kind: False mutes a detector, a mapping tunes it, and a function adds one of the user's own.
DetectorSettings = Mapping[str, object]
# Takes the newest steps. Returns None, a sentence, or (severity, evidence, advice).
UserDetector = Callable[[Sequence[StepMetrics]], object]

_EVERY_KIND = "*"  # in stop_on
# Release 0.1 let a user's detector take these names, though the guard had findings of them too.
_NEVER_RESERVED = ("kl_above_target", "reward_shift", "dropout_inflates_kl")


def configured_detectors(settings: DetectorSettings) -> list[Detector]:
    """The registry's detectors, each with the user's tuning. The muted ones are among them."""
    detectors = []
    for kind, detector in DETECTORS.items():
        setting = settings.get(kind, True)
        if isinstance(setting, Mapping):
            detectors.append(detector(**setting))
        else:
            detectors.append(detector())
    return detectors


def muted_kinds(settings: DetectorSettings) -> set[str]:
    """The built-in kinds that the user has turned off, or whose name a detector of their own has taken."""
    return {kind for kind, setting in settings.items() if setting is False or callable(setting)}


def user_detectors(settings: DetectorSettings) -> dict[str, UserDetector]:
    """The user's own detectors, by kind."""
    return {kind: setting for kind, setting in settings.items() if callable(setting)}


def not_checked(inputs: Collection[str], settings: DetectorSettings, beta: object = None) -> dict[str, str]:
    """The kinds of failure that a run was not checked for, each with the reason.

    Args:
        inputs: The fields of StepMetrics that the run has had values for.
        settings: The user's `detectors` setting.
        beta: The trainer's setting, if it is known.
    """
    reasons = {}
    if settings.get(HACKING) is False:
        reasons[HACKING] = "muted"
    logged = set(inputs)
    for kind, detector in KINDS.items():
        missing = [needed for needed in detector.needs if logged.isdisjoint(needed.any_of)]
        if settings.get(kind) is False and detector.needs:
            reasons[kind] = "muted"
        elif missing == [KL] and isinstance(beta, float | int) and beta > 0:
            reasons[kind] = "needs KL, which is missing or exactly 0 although beta is above 0"
        elif missing and detector.reports_missing_input:
            reasons[kind] = f"needs {missing[0].description}"
    return reasons


def require_valid(settings: DetectorSettings, stop_on: Collection[str]) -> None:
    """Raise a ValueError that names the first mistake in the `detectors` and `stop_on` settings."""
    if not isinstance(settings, Mapping):
        raise ValueError(f'detectors must be a dict, such as {{"truncation": False}}, not {type(settings).__name__}.')
    for kind, setting in settings.items():
        _require_valid_setting(kind, setting)
    if isinstance(stop_on, str) or not isinstance(stop_on, Collection):
        raise ValueError(f'stop_on must be a list of kinds, such as ["no_signal"], not {stop_on!r}.')
    for entry in stop_on:
        kind, _, severity = str(entry).partition(":")
        if kind not in (*KINDS, *settings, _EVERY_KIND) or severity not in ("", "warning"):
            raise ValueError(f'stop_on has {entry!r}. Give "kind" or "kind:warning", of: {_known_kinds()}, or "*".')
        if settings.get(kind) is False:
            raise ValueError(f"stop_on has {kind!r}, but that detector is muted.")
        is_built_in = kind in KINDS and not callable(settings.get(kind))
        if is_built_in and not severity and not KINDS[kind].can_be_critical:
            raise ValueError(f'{kind} is never critical, so it would stop nothing. Write "{kind}:warning" in stop_on.')


def _require_valid_setting(kind: str, setting: object) -> None:
    is_built_in = kind in KINDS
    if callable(setting):
        is_reserved = is_built_in and not KINDS[kind].subject and kind not in _NEVER_RESERVED
        if is_reserved or not isinstance(kind, str) or not kind.isidentifier():
            raise ValueError(f"A detector of your own needs a new name of letters and underscores, not {kind!r}.")
    elif not is_built_in:
        raise ValueError(f"There is no detector {kind!r}. There are: {_known_kinds()}.")
    elif isinstance(setting, Mapping):
        tunable = _tunable(kind)
        for name, value in setting.items():
            if name not in tunable:
                raise ValueError(f"{kind} has no setting {name!r}. It has: {', '.join(tunable) or 'none'}.")
            require_number(f"{kind}.{name}", value, above=0)
    elif not isinstance(setting, bool):
        raise ValueError(f"detectors[{kind!r}] must be False or a dict of its settings, not {setting!r}.")


def _tunable(kind: str) -> list[str]:
    detector: object = DETECTORS.get(kind)
    if not is_dataclass(detector):
        return []
    return [field.name for field in fields(detector)]


def _known_kinds() -> str:
    return ", ".join(sorted(KINDS))
