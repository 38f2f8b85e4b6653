"""Read the decision that a completion states."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sentinel.metrics import ratio

UNPARSED = "UNPARSED"


def parse_choice(completion: str) -> str | None:
    """The upper-case decision, or None. An array of decisions counts as its first."""
    text = _without_thinking(completion).strip()
    for candidate in (text, text[text.find("{") : text.rfind("}") + 1]):
        try:
            return _choice_in(json.loads(candidate))
        except (ValueError, RecursionError):
            continue
    return None


def choice_metrics(completions: Sequence[str]) -> dict[str, Any]:
    choices = [parse_choice(completion) for completion in completions]
    counts = Counter(choice or UNPARSED for choice in choices)
    parsed = Counter(choice for choice in choices if choice)
    shares = [count / parsed.total() for count in parsed.values()]
    return {
        "unique_completion_ratio": ratio(len({" ".join(text.split()) for text in completions}), len(completions)),
        "decision_distribution": {choice: ratio(count, len(choices)) for choice, count in counts.items()},
        "decision_variety": len(counts),
        "decision_entropy": round(sum((share * math.log2(1 / share) for share in shares), 0.0), 4),
    }


def _without_thinking(text: str) -> str:
    # Not a regular expression: that takes quadratic time on a completion that repeats an unclosed tag.
    kept, position = [], 0
    while (start := text.find("<think>", position)) >= 0 and (end := text.find("</think>", start)) >= 0:
        kept.append(text[position:start])
        position = end + len("</think>")
    return "".join([*kept, text[position:]])


def _choice_in(value: Any) -> str | None:
    if isinstance(value, list) and value:
        value = value[0]
    if not isinstance(value, dict):
        return None
    choice = value.get("decision") or value.get("action") or value.get("action_type")
    return str(choice).upper() if choice else None
