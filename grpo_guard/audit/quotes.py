"""Marks a completion's words where a finding or a reason quotes them, so that they can be taken out again."""

import re

MAX_QUOTED_CHARACTERS = 120

_QUOTE = re.compile("«[^«»]*»")


def quoted(text: str) -> str:
    text = " ".join(text.replace("«", '"').replace("»", '"').split())
    half = MAX_QUOTED_CHARACTERS // 2
    return f"«{text}»" if len(text) <= MAX_QUOTED_CHARACTERS else f"«{text[:half]} … {text[-half:]}»"


def without_quotes(sentence: str) -> str:
    return _QUOTE.sub("«text left out»", sentence)
