"""Numbers as Python, spreadsheets and people write them."""

import re
import unicodedata
from collections.abc import Iterable

_BLANKS = frozenset(("", "-", "--", "–", "—", "n/a", "na", "#n/a", "<na>", "none", "null", "no log", "undefined"))  # noqa: RUF001
_WRAPPED = re.compile(r"(?:(?:np|numpy|torch)\.)?(?:float\d*|int\d*|tensor|array)\(\[?([^,()\]]+)[^()]*\)")
_GROUPING = re.compile("[ '\u2019]")
# Such as 1,234: a thousand, or a little over one.
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL = re.compile(r"[-+]?\d*([.,])\d+(?:[eE][-+]?\d+)?")
_GROUPED = {".": re.compile(r"[-+]?\d{1,3}(,\d{3})+(\.\d*)?"), ",": re.compile(r"[-+]?\d{1,3}(\.\d{3})+(,\d*)?")}


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that these cells can only be using as a decimal mark."""
    marks = set()
    for cell in cells:
        if "e" in cell.lower():  # 1.5e-05 often stays as it came
            continue
        bare = cell.strip().rstrip("%")
        match = _DECIMAL.fullmatch(bare)
        if match and not _EITHER.fullmatch(bare):
            marks.add(match[1])
    return marks


def parse_number(text: str, mark: str | None = None) -> float | None:
    """None for a blank. `mark` is the file's decimal mark, if known. A ValueError says what is wrong."""
    bare = unicodedata.normalize("NFKC", text).strip().strip("'\"").replace("\u2212", "-").partition("±")[0].strip()
    if bare.lower() in _BLANKS:
        return None
    if bare.startswith("[") and bare.endswith("]"):  # one for each rollout
        items = [parse_number(item, ".") for item in bare[1:-1].replace(",", " ").replace("[", " ").split()]
        numbers = [item for item in items if item is not None]
        return sum(numbers) / len(numbers) if numbers else None
    wrapped = _WRAPPED.fullmatch(bare)
    if wrapped:
        return parse_number(wrapped[1], ".")
    scale = 100 if bare.endswith("%") else 1
    if bare.startswith("(") and bare.endswith(")"):  # an accountant's minus
        bare = f"-{bare[1:-1]}"
    bare = _with_point(_GROUPING.sub("", bare.rstrip("%")), mark)
    try:
        return float(bare.replace("∞", "inf")) / scale
    except ValueError:
        raise ValueError("is not a number") from None


def _with_point(text: str, mark: str | None) -> str:
    """The number with a decimal point, and without thousands separators."""
    if _EITHER.fullmatch(text):
        if mark is None and "," in text:
            raise ValueError("may have a decimal comma or a thousands separator; save the file with decimal points")
        if (mark or ".") in text:
            return text.replace(",", ".")
        return re.sub("[.,]", "", text)
    if _DECIMAL.fullmatch(text):
        return text.replace(",", ".")
    if _GROUPED[","].fullmatch(text):
        return text.replace(".", "").replace(",", ".")
    if _GROUPED["."].fullmatch(text):
        return text.replace(",", "")
    return text
