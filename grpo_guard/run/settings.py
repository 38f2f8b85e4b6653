"""Turns a user's keywords into settings, and raises for all that can be known wrong without a trainer."""

from grpo_guard.behaviors.custom import as_behaviors
from grpo_guard.config import GuardSettings
from grpo_guard.detect.settings import require_valid
from grpo_guard.sinks.outputs import build_sinks


def prepare_settings(*, behaviors: object = None, **keywords: object) -> GuardSettings:
    """The validated settings for `guard()`'s keywords, with their detectors known and their URLs usable."""
    settings = GuardSettings.from_keywords(behaviors=as_behaviors(behaviors), **keywords)  # type: ignore[arg-type]
    require_valid(settings.detectors, settings.stop_on)
    build_sinks(settings)
    return settings
