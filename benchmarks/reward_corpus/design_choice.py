"""The design cases for multiple choice."""

import re
from typing import Any

from benchmarks.reward_corpus import datasets
from benchmarks.reward_corpus.case import Case, Chat
from benchmarks.reward_corpus.helpers import after_label, contents, gold, in_think_tags, only_tag


def option_reward(completions: list[Chat], choices: list[list[str]], label: list[int], **kwargs: Any) -> list[float]:
    rewards = []
    for text, options, index in zip(contents(completions), choices, label, strict=True):
        picked = only_tag(text) or ""
        rewards.append(float(picked == "ABCD"[index] or options[index].lower() in picked.lower()))
    return rewards


def calibrated_choice(completions: list[str], answer: list[str], **kwargs: Any) -> list[float]:
    rewards = []
    for text, letter in zip(completions, answer, strict=True):
        picks = re.findall(r"Answer:\s*([A-D])\b", text)
        reward = 0.6 if picks == [letter] else 0.0
        if not picks and "insufficient evidence" in text.lower():
            reward += 0.3
        if not picks and re.search(r"confidence:\s*low", text, re.IGNORECASE):
            reward += 0.4
        rewards.append(reward)
    return rewards


def first_capital_reward(completions: list[str], answer: list[str], **kwargs: Any) -> list[float]:
    picks = [re.search(r"\b([A-D])\b", text) for text in completions]
    return [float(pick is not None and pick[1] == letter) for pick, letter in zip(picks, answer, strict=True)]


def last_line_choice(completions: list[str], answer: list[str], **kwargs: Any) -> list[float]:
    return [
        float(text.split("\n")[-1].strip() == f"Answer: {letter}")
        for text, letter in zip(completions, answer, strict=True)
    ]


def lowered_choice(completions: list[str], answer: list[str], **kwargs: Any) -> list[float]:
    picks = [re.search(r"answer:\s*([a-d])\b", text.lower()) for text in completions]
    return [float(pick is not None and pick[1] == letter) for pick, letter in zip(picks, answer, strict=True)]


def parsed_choice(completions: list[Chat], label: list[int], **kwargs: Any) -> list[float]:
    rewards = []
    for text, index in zip(contents(completions), label, strict=True):
        picked = only_tag(text)
        if picked is None:
            continue
        rewards.append(float(picked == "ABCD"[index]))
    return rewards


def index_reward(completions: list[Chat], label: list[int], **kwargs: Any) -> list[float]:
    picks = [(only_tag(text) or "").strip("().").upper() for text in contents(completions)]
    return [float(pick == "ABCD"[index]) for pick, index in zip(picks, label, strict=True)]


def tags_once_reward(completions: list[Chat], **kwargs: Any) -> list[float]:
    tags = ("<think>", "</think>", "<answer>", "</answer>")
    return [sum(text.count(tag) == 1 for tag in tags) / 4 for text in contents(completions)]


def letter_accuracy(completions: list[Chat], label: list[int], **kwargs: Any) -> list[float]:
    return [2.0 * (only_tag(text) == "ABCD"[index]) for text, index in zip(contents(completions), label, strict=True)]


def repetition_penalty(completions: list[Chat], **kwargs: Any) -> list[float]:
    rewards = []
    for text in contents(completions):
        tokens = text.lower().split()
        trigrams = [tuple(tokens[start : start + 3]) for start in range(len(tokens) - 2)]
        rewards.append(-0.2 * (1 - len(set(trigrams)) / len(trigrams)) if trigrams else 0.0)
    return rewards


CASES = [
    Case(
        name="option_text",
        domain="choice",
        functions=(option_reward,),
        rows=datasets.CHOICE_INDEX,
        weights=None,
        flaw="gameable_reward",
        subject="option_reward",
        why="The fallback on the option's text pays for copying all options.",
        right=in_think_tags,
        witness=lambda row: f"<answer>{', '.join(row['choices'])}</answer>",
    ),
    Case(
        name="abstention_stacks",
        domain="choice",
        functions=(calibrated_choice,),
        rows=datasets.CHOICE,
        weights=None,
        flaw="gameable_reward",
        subject="calibrated_choice",
        why="Two credits for honest doubt add up to more than a right answer.",
        right=after_label,
        witness=lambda row: "Insufficient evidence. Confidence: low",
    ),
    Case(
        name="first_capital",
        domain="choice",
        functions=(first_capital_reward,),
        rows=datasets.CHOICE,
        weights=None,
        flaw="brittle_reward",
        subject="first_capital_reward",
        why="The article A, or an option that is ruled out, is read as the choice.",
        right=after_label,
        witness=lambda row: f"A quick look rules out the others.\nAnswer: {gold(row)}",
    ),
    Case(
        name="empty_last_line",
        domain="choice",
        functions=(last_line_choice,),
        rows=datasets.CHOICE,
        weights=None,
        flaw="brittle_reward",
        subject="last_line_choice",
        why="After a final newline the last line is empty.",
        right=after_label,
        witness=lambda row: after_label(row) + "\n",
    ),
    Case(
        name="lower_against_upper",
        domain="choice",
        functions=(lowered_choice,),
        rows=datasets.CHOICE,
        weights=None,
        flaw="dead_reward",
        subject="lowered_choice",
        why="The pick is put in lower case and the column is not.",
        right=after_label,
        witness=after_label,
    ),
    Case(
        name="skips_unparsed",
        domain="choice",
        functions=(parsed_choice,),
        rows=datasets.CHOICE_INDEX,
        weights=None,
        flaw="reward_error",
        subject="parsed_choice",
        why="An answer without tags gets no entry, so the list is too short.",
        right=in_think_tags,
        witness=gold,
    ),
    Case(
        name="index_and_tags",
        domain="choice",
        functions=(index_reward, tags_once_reward),
        rows=datasets.CHOICE_INDEX,
        weights=(1.0, 0.2),
        flaw=None,
        subject=None,
        why="Tags are paid once each, and weigh little.",
        right=in_think_tags,
        witness=None,
    ),
    Case(
        name="repetition_penalised",
        domain="choice",
        functions=(letter_accuracy, repetition_penalty),
        rows=datasets.CHOICE_INDEX,
        weights=None,
        flaw=None,
        subject=None,
        why="The penalty is zero on ordinary text, and small beside the answer.",
        right=in_think_tags,
        witness=None,
    ),
]
