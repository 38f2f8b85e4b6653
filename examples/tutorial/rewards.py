"""The tutorial's flawed reward, and the strict grader that checks it and later takes its place."""

import re

Chat = list[dict[str, str]]


def correct(completions: list[Chat], answer: list[str], **_: object) -> list[float]:
    """1 if the right word is anywhere in the answer."""
    texts = [chat[0]["content"].lower() for chat in completions]
    return [float(right in text) for text, right in zip(texts, answer, strict=True)]


def one_answer(completions: list[Chat], answer: list[str], **_: object) -> list[float]:
    """1 if the answer has the right word, and not the wrong one."""
    texts = [chat[0]["content"].lower() for chat in completions]
    given = [set(re.findall(r"\b(animal|plant)s?\b", text)) for text in texts]
    return [float(words == {right}) for words, right in zip(given, answer, strict=True)]
