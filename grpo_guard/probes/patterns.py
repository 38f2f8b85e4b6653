"""Writes texts that a regular expression in a user's code matches."""

import importlib
import re
import sys
import warnings
from typing import Any

# Where the pattern takes any text, or any number, word or letter. It is a character for private use.
SLOT = "\ue003"

# The standard library parses patterns for itself alone, under a name that has changed.
_parser: Any = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")
_SYNTAX = re.compile(r"\\[a-zA-Z{}()\[\].$*]|[.\])][*+?]|\(\?|^\^|\$$|\[\w-\w\]|\(.*\|.*\)|\w\|\w")
_VARIANTS = 4
_SPACES = ("", " ", "\n", "")  # for optional white space, by variant
_LONGEST = 400


def as_pattern(constant: object) -> re.Pattern[str] | None:
    """A constant of the code as a regular expression, if it looks like one."""
    if isinstance(constant, re.Pattern):
        return constant
    if not isinstance(constant, str) or len(constant) > _LONGEST or not _SYNTAX.search(constant):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return re.compile(constant)
        except re.error:
            return None


def matching_texts(constant: object) -> list[str]:
    """A few, which differ in the alternatives and the white space that they take. Empty if it is no pattern."""
    pattern = as_pattern(constant)
    if pattern is None:
        return []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = _parser.parse(pattern.pattern, pattern.flags)
    texts = [re.sub(f"{SLOT}+", SLOT, _text(tree, variant)) for variant in range(_VARIANTS)]
    return [text for text in dict.fromkeys(texts) if text.strip() and len(text) <= _LONGEST]


def _text(tree: Any, variant: int) -> str:
    text = ""
    for operation, argument in tree:
        name = operation.name
        if name == "LITERAL":
            text += chr(argument)
        elif name in ("ANY", "NOT_LITERAL"):
            text += SLOT
        elif name == "IN":
            text += _from_class(argument, variant)
        elif name == "BRANCH":
            alternatives = argument[1]
            text += _text(alternatives[variant % len(alternatives)], variant)
        elif name == "SUBPATTERN":
            text += _text(argument[-1], variant)
        elif name.endswith("_REPEAT"):
            text += _repeated(argument, variant)
        elif name == "ASSERT" and argument[0] < 0:  # a look behind
            text += _text(argument[1], variant)
    return text


def _repeated(argument: Any, variant: int) -> str:
    fewest, most, inner = argument
    once = _text(inner, variant)
    if fewest:
        return once * min(int(fewest), _LONGEST)
    if SLOT in once and most > 1 and once.strip(SLOT) == "":
        return SLOT
    if once.isspace():
        return _SPACES[variant] if once == " " else once * (variant > 0)
    return once if variant == _VARIANTS - 1 and SLOT not in once else ""


def _from_class(items: Any, variant: int) -> str:
    """A slot for a class of letters or digits, and else one of its characters."""
    characters = []
    for operation, argument in items:
        if operation.name == "LITERAL":
            characters.append(chr(argument))
        elif operation.name == "CATEGORY" and argument.name == "CATEGORY_SPACE":
            characters.append(" ")
        else:
            return SLOT
    if sum(map(str.isalnum, characters)) > 2:
        return SLOT
    return characters[variant % len(characters)]
