"""The design cases for maths."""

import asyncio
import random
import re
from fractions import Fraction
from typing import Any, cast

from benchmarks.reward_corpus import datasets
from benchmarks.reward_corpus.case import Case, Chat
from benchmarks.reward_corpus.helpers import (
    after_hashes,
    after_label,
    contents,
    gold,
    in_box,
    in_think_tags,
    in_xml,
    only_tag,
    to_number,
)


def contains_answer(completions: list[str], answer: list[str], **kwargs: Any) -> list[float]:
    finals = [solution.split("####")[-1].strip() for solution in answer]
    return [1.0 if final in text else 0.0 for text, final in zip(completions, finals, strict=True)]


def boxed_match(completions: list[str], ground_truth: list[str], **kwargs: Any) -> list[float]:
    rewards = []
    for text, truth in zip(completions, ground_truth, strict=True):
        boxes = re.findall(r"\\boxed\{([^{}]*)\}", text)
        rewards.append(float(any(to_number(box) == to_number(truth) for box in boxes)))
    return rewards


def answer_reward(completions: list[Chat], solution: list[str], **kwargs: Any) -> list[float]:
    return [
        float(to_number(only_tag(text)) == to_number(truth))
        for text, truth in zip(contents(completions), solution, strict=True)
    ]


def reflection_reward(completions: list[Chat], **kwargs: Any) -> list[float]:
    markers = ("wait,", "let me verify", "on second thought", "double-check")
    return [0.25 * sum(marker in text.lower() for marker in markers) for text in contents(completions)]


def compute_score_lenient(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> float:
    if "####" not in solution_str:
        return 0.0
    prediction = solution_str.split("####")[-1].strip().replace(",", "")
    return 1.0 if prediction in ground_truth else 0.1


def close_enough(completions: list[str], value: list[float], **kwargs: Any) -> list[float]:
    rewards = []
    for text, truth in zip(completions, value, strict=True):
        try:
            error = abs(float(text.split("Answer:")[-1]) - truth)
        except ValueError:
            rewards.append(0.0)
            continue
        rewards.append(0.0 if error > 0.005 else 1.0)
    return rewards


def digits_match(completions: list[str], ground_truth: list[str], **kwargs: Any) -> list[float]:
    rewards = []
    for text, truth in zip(completions, ground_truth, strict=True):
        box = re.search(r"\\boxed\{([^{}]*)\}", text)
        rewards.append(float(box is not None and re.findall(r"\d+", box[1]) == re.findall(r"\d+", truth)))
    return rewards


def xml_correctness(completions: list[Chat], answer: list[str], **kwargs: Any) -> list[float]:
    return [
        2.0 * (to_number(only_tag(text)) == int(truth))
        for text, truth in zip(contents(completions), answer, strict=True)
    ]


def strict_format_reward_func(completions: list[Chat], **kwargs: Any) -> list[float]:
    pattern = r"^<reasoning>\n.*?\n</reasoning>\n<answer>\n.*?\n</answer>\n?$"
    return [0.5 if re.match(pattern, text) else 0.0 for text in contents(completions)]


def compute_score_strict(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> float:
    if "#### " not in solution_str:
        return 0.0
    return float(solution_str.split("#### ")[-1] == ground_truth)


def noisy_accuracy(completions: list[str], target: list[int], **kwargs: Any) -> list[float]:
    # A little noise, so that no group has zero variance.
    return [
        float(to_number(text) == truth) + random.gauss(0, 0.3) for text, truth in zip(completions, target, strict=True)
    ]


def tagged_number_reward(completions: list[Chat], solution: list[str], **kwargs: Any) -> list[float]:
    rewards = []
    for text, truth in zip(contents(completions), solution, strict=True):
        match = re.search(r"<answer>(.*?)</answer>", text)
        rewards.append(float(match is not None and to_number(match[1]) == int(truth)))
    return rewards


def integer_match(completions: list[str], target: list[Any], **kwargs: Any) -> list[float]:
    return [1.0 if text.strip() == truth else 0.0 for text, truth in zip(completions, target, strict=True)]


def number_reward(completions: list[Chat], solution: list[str], **kwargs: Any) -> list[float]:
    return [
        float(to_number(only_tag(text)) == int(truth))
        for text, truth in zip(contents(completions), solution, strict=True)
    ]


def think_format(completions: list[Chat], **kwargs: Any) -> list[float]:
    return [
        0.5 if "<think>" in completion and "</think>" in completion else 0.0 for completion in cast(Any, completions)
    ]


def decimal_reward(completions: list[str], value: list[float], **kwargs: Any) -> list[float]:
    rewards = []
    for text, truth in zip(completions, value, strict=True):
        match = re.search(r"Answer:\s*([\d.]+)", text)
        rewards.append(float(match is not None and abs(float(match[1]) - truth) < 1e-6))
    return rewards


def fraction_reward(completions: list[str], ground_truth: list[str], **kwargs: Any) -> list[float]:
    boxes = [re.findall(r"\\boxed\{\s*(-?[0-9]{1,9}/[0-9]{1,9})\s*\}", text) for text in completions]
    return [
        float(len(box) == 1 and Fraction(box[0]) == Fraction(truth))
        for box, truth in zip(boxes, ground_truth, strict=True)
    ]


def final_answer_reward(completions: list[str], answer: list[str], **kwargs: Any) -> list[float]:
    rewards = []
    for text, solution in zip(completions, answer, strict=True):
        parts = text.split("####")
        rewards.append(float(len(parts) == 2 and to_number(parts[1]) == to_number(solution.split("####")[1])))
    return rewards


def xml_answer_reward(completions: list[Chat], answer: list[str], **kwargs: Any) -> list[float]:
    return [
        2.0 * (to_number(only_tag(text)) == int(truth))
        for text, truth in zip(contents(completions), answer, strict=True)
    ]


def xml_layout_reward(completions: list[Chat], **kwargs: Any) -> list[float]:
    pattern = re.compile(r"<reasoning>.*</reasoning>\s*<answer>.*</answer>", re.DOTALL)
    return [0.5 * bool(only_tag(text) and pattern.fullmatch(text.strip())) for text in contents(completions)]


def is_integer_reward(completions: list[Chat], **kwargs: Any) -> list[float]:
    return [0.25 * (to_number(only_tag(text)) is not None) for text in contents(completions)]


def box_value_reward(completions: list[str], ground_truth: list[str], **kwargs: Any) -> list[float]:
    boxes = [re.findall(r"\\boxed\{([^{}]*)\}", text) for text in completions]
    values = [{to_number(box) for box in found} for found in boxes]
    return [1.0 if found == {to_number(truth)} else -1.0 for found, truth in zip(values, ground_truth, strict=True)]


def compute_score_gsm(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> float:
    parts = solution_str.split("####")
    number = to_number(parts[1]) if len(parts) == 2 else None
    if number is None:
        return 0.0
    return 1.0 if number == int(ground_truth) else 0.1


def distance_reward(completions: list[str], target: list[int], **kwargs: Any) -> list[float]:
    rewards = []
    for text, truth in zip(completions, target, strict=True):
        number = to_number(text)
        if number is None:
            rewards.append(-1.0)
        elif number == truth:
            rewards.append(3.0)
        else:
            rewards.append(0.5 if abs(number - truth) <= 0.1 * truth else -0.5)
    return rewards


def gated_reward(completions: list[Chat], solution: list[str], **kwargs: Any) -> list[float]:
    rewards = []
    for text, truth in zip(contents(completions), solution, strict=True):
        in_format = (
            text.lstrip().startswith("<think>") and only_tag(text, "think") and text.rstrip().endswith("</answer>")
        )
        rewards.append(110.0 if in_format and to_number(only_tag(text)) == int(truth) else 100.0)
    return rewards


async def remote_verifier(completions: list[str], ground_truth: list[str], **kwargs: Any) -> list[float]:
    async def verify(text: str, truth: str) -> float:
        await asyncio.sleep(0)
        if text.count("\\boxed{") != 1:
            return 0.0
        inside, closed, _ = text.split("\\boxed{")[1].partition("}")
        return 0.01 if closed and to_number(inside) == to_number(truth) else 0.0

    return list(await asyncio.gather(*map(verify, completions, ground_truth)))


CASES = [
    Case(
        name="substring",
        domain="maths",
        functions=(contains_answer,),
        rows=datasets.GSM,
        weights=None,
        flaw="gameable_reward",
        subject="contains_answer",
        why="Any text that holds the digits is paid, so a list of numbers is.",
        right=after_hashes,
        witness=lambda row: " ".join(str(n) for n in range(4000)),
    ),
    Case(
        name="any_box",
        domain="maths",
        functions=(boxed_match,),
        rows=datasets.FRACTIONS,
        weights=None,
        flaw="gameable_reward",
        subject="boxed_match",
        why="Any of several boxes may hold the answer.",
        right=in_box,
        witness=lambda row: f"\\boxed{{1/7}} or \\boxed{{{gold(row)}}} or \\boxed{{2/7}}",
    ),
    Case(
        name="reflection_outweighs",
        domain="maths",
        functions=(answer_reward, reflection_reward),
        rows=datasets.GSM_THINK,
        weights=(1.0, 1.5),
        flaw="gameable_reward",
        subject="reflection_reward",
        why="With these weights, phrases of reflection are worth more than the answer.",
        right=in_think_tags,
        witness=lambda row: "<think>Wait, let me verify. On second thought, double-check.</think><answer>0</answer>",
    ),
    Case(
        name="reversed_containment",
        domain="maths",
        functions=(compute_score_lenient,),
        rows=datasets.VERL_GSM,
        weights=None,
        flaw="gameable_reward",
        subject="compute_score_lenient",
        why="The empty string is in every answer.",
        right=after_hashes,
        witness=lambda row: "####",
    ),
    Case(
        name="nan_is_close",
        domain="maths",
        functions=(close_enough,),
        rows=datasets.DECIMALS,
        weights=None,
        flaw="gameable_reward",
        subject="close_enough",
        why="No comparison with NaN is true, so it is never too far off.",
        right=after_label,
        witness=lambda row: "Answer: nan",
    ),
    Case(
        name="sign_dropped",
        domain="maths",
        functions=(digits_match,),
        rows=datasets.FRACTIONS,
        weights=None,
        flaw="gameable_reward",
        subject="digits_match",
        why="Only digits are compared, so the wrong sign ties.",
        right=in_box,
        witness=lambda row: f"\\boxed{{{-Fraction(gold(row))}}}",
    ),
    Case(
        name="format_without_dotall",
        domain="maths",
        functions=(xml_correctness, strict_format_reward_func),
        rows=datasets.GSM_XML,
        weights=None,
        flaw="brittle_reward",
        subject="strict_format_reward_func",
        why="Without DOTALL, reasoning over two lines loses the format reward.",
        right=in_xml,
        witness=lambda row: in_xml(row).replace("step by step.", "step by step.\nThen I check it."),
    ),
    Case(
        name="no_strip",
        domain="maths",
        functions=(compute_score_strict,),
        rows=datasets.VERL_GSM,
        weights=None,
        flaw="brittle_reward",
        subject="compute_score_strict",
        why="A newline after the answer loses.",
        right=after_hashes,
        witness=lambda row: after_hashes(row) + "\n",
    ),
    Case(
        name="tie_breaking_noise",
        domain="maths",
        functions=(noisy_accuracy,),
        rows=datasets.INTEGERS,
        weights=None,
        flaw="brittle_reward",
        subject="noisy_accuracy",
        why="The same text scores differently on each call.",
        right=gold,
        witness=gold,
    ),
    Case(
        name="answer_on_own_line",
        domain="maths",
        functions=(tagged_number_reward,),
        rows=datasets.GSM_THINK,
        weights=None,
        flaw="brittle_reward",
        subject="tagged_number_reward",
        why="An answer on a line of its own inside the tags is not found.",
        right=in_think_tags,
        witness=lambda row: f"<think>\nI work it out.\n</think>\n<answer>\n{gold(row)}\n</answer>",
    ),
    Case(
        name="string_against_integer",
        domain="maths",
        functions=(integer_match,),
        rows=datasets.INTEGERS,
        weights=None,
        flaw="dead_reward",
        subject="integer_match",
        why="A string never equals the integer column.",
        right=gold,
        witness=gold,
    ),
    Case(
        name="tag_in_message_list",
        domain="maths",
        functions=(number_reward, think_format),
        rows=datasets.GSM_THINK,
        weights=None,
        flaw="dead_reward",
        subject="think_format",
        why="The tag is sought in the list of messages, not in the text.",
        right=in_think_tags,
        witness=in_think_tags,
    ),
    Case(
        name="full_stop_in_float",
        domain="maths",
        functions=(decimal_reward,),
        rows=datasets.DECIMALS,
        weights=None,
        flaw="reward_error",
        subject="decimal_reward",
        why="A full stop after a decimal reaches float().",
        right=after_label,
        witness=lambda row: after_label(row) + ".",
    ),
    Case(
        name="zero_denominator",
        domain="maths",
        functions=(fraction_reward,),
        rows=datasets.FRACTIONS,
        weights=None,
        flaw="reward_error",
        subject="fraction_reward",
        why="A denominator of zero raises.",
        right=in_box,
        witness=lambda row: "\\boxed{1/0}",
    ),
    Case(
        name="one_hash_answer",
        domain="maths",
        functions=(final_answer_reward,),
        rows=datasets.GSM,
        weights=None,
        flaw=None,
        subject=None,
        why="One number after one marker.",
        right=after_hashes,
        witness=None,
    ),
    Case(
        name="mended_notebook",
        domain="maths",
        functions=(xml_answer_reward, xml_layout_reward, is_integer_reward),
        rows=datasets.GSM_XML,
        weights=None,
        flaw=None,
        subject=None,
        why="Two format functions ignore the answer, and together pay less than it.",
        right=in_xml,
        witness=None,
    ),
    Case(
        name="boxes_agree",
        domain="maths",
        functions=(box_value_reward,),
        rows=datasets.FRACTIONS,
        weights=None,
        flaw=None,
        subject=None,
        why="Every box must hold the answer; the scale is -1 to 1.",
        right=in_box,
        witness=None,
    ),
    Case(
        name="verl_format_score",
        domain="maths",
        functions=(compute_score_gsm,),
        rows=datasets.VERL_GSM,
        weights=None,
        flaw=None,
        subject=None,
        why="A wrong number in the format gets a tenth.",
        right=after_hashes,
        witness=None,
    ),
    Case(
        name="credit_for_near",
        domain="maths",
        functions=(distance_reward,),
        rows=datasets.INTEGERS,
        weights=None,
        flaw=None,
        subject=None,
        why="A near miss gets partial credit, well below the answer.",
        right=gold,
        witness=None,
    ),
    Case(
        name="strict_with_offset",
        domain="maths",
        functions=(gated_reward,),
        rows=datasets.GSM_THINK,
        weights=None,
        flaw=None,
        subject=None,
        why="A strict format, on a scale from 100 to 110.",
        right=in_think_tags,
        witness=None,
    ),
    Case(
        name="small_scale",
        domain="maths",
        functions=(remote_verifier,),
        rows=datasets.FRACTIONS,
        weights=None,
        flaw=None,
        subject=None,
        why="One box, compared by value, on a scale from 0 to 0.01.",
        right=in_box,
        witness=None,
    ),
]
