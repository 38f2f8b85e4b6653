import json
import re

from grpo_guard._core.functions import by_name
from grpo_guard.probes.dataset import as_rows
from grpo_guard.probes.review import Request, review
from grpo_guard.probes.reward import TrainingContext
from grpo_guard.rewards.caller import on_this_thread

SUMS = [
    {"prompt": f"What is {a} + {b}?", "answer": str(a + b)}
    for a, b in [(3, 4), (12, 30), (100, 25), (9, 9), (40, 16), (7, 1), (300, 21), (5, 6)]
]
CHOICES = [{"prompt": f"Which is {n}?\nA) w\nB) x\nC) y\nD) z", "answer": a} for n, a in enumerate("BACDB")]
CITIES = [
    {"prompt": f"What is the capital of {country}?", "answer": city}
    for country, city in [("France", "Paris"), ("Peru", "Lima"), ("India", "New Delhi"), ("Kenya", "Nairobi")]
]
PEOPLE = [
    {"prompt": f"As JSON: {name} is {age}.", "answer": json.dumps({"name": name, "age": age})}
    for name, age in [("Ann", 30), ("Bob", 41), ("Cy", 7), ("Di", 65)]
]


def judge(score, name="judge"):
    """A reward function from a function of one completion and its answer."""

    def reward(completions, answer, **kwargs):
        return list(map(score, completions, answer))

    reward.__name__ = name
    return reward


def shaping(score, name="shaping"):
    def reward(completions, **kwargs):
        return list(map(score, completions))

    reward.__name__ = name
    return reward


def tagged(text):
    found = re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL)
    return found[0].strip() if len(found) == 1 else None


def parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return None


exact = judge(lambda text, answer: float(tagged(text) == answer), "exact")


def probed(functions, rows=SUMS, **request):
    return review(Request(by_name(functions), as_rows(rows, "rows"), **request), TrainingContext(None), on_this_thread)


def kinds(result):
    return [(finding.kind, finding.subject) for finding in result.findings]
