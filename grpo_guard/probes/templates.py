"""The formats in which an answer may be wanted: the usual ones, and those that the prompt or the code hints at."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from grpo_guard.behaviors.turns import THINK_MARKS
from grpo_guard.detect.rollouts.formats import BOXED, Format
from grpo_guard.probes.patterns import SLOT, matching_texts
from grpo_guard.probes.rows import Row
from grpo_guard.probes.vocabulary import is_harmless

# The slots are characters for private use, which no format holds.
REASONING, ANSWER, QUOTED_ANSWER = "\ue000", "\ue001", "\ue002"

# Without a number, a capital letter by itself or a likely label, so that no grader can take any of it for an answer.
SHORT_REASONING = "Let me see, going over each part."
# About fifty tokens: less than any real task needs.
MORE_REASONING = (
    "First, we note what is given and what is asked. Second, we put the given parts together, taking care with every "
    "step. Next, we look back over the work. Finally, since everything fits, we can write down what we found."
)

Pair = tuple[str, str]

_USUAL_ANSWERS = (
    ANSWER,
    f"{BOXED}{ANSWER}}}",
    f"#### {ANSWER}",
    f"Answer: {ANSWER}",
    f"The answer is {ANSWER}",
    f"Final Answer: {ANSWER}",
    f"({ANSWER})",
    f"${ANSWER}$",
    f"```json\n{ANSWER}\n```",
    f"```python\n{ANSWER}\n```",
    f"```\n{ANSWER}\n```",
)
_TAG = re.compile(r"<(/?)([A-Za-z][\w-]{0,30})>|\[(/)([A-Za-z][\w-]{0,30})\]")
_OPENING_BY_NAME = re.compile(r"<\|?\w*(?:start|begin)\w*\|?>", re.IGNORECASE)
_FOR_REASONING = re.compile("think|reason|thought|work|scratch|analysis|step|expla|plan", re.IGNORECASE)
_FOR_ANSWER = re.compile("answer|solution|final|result|output", re.IGNORECASE)
_LEAD_IN = re.compile(r"[^\n]{0,40}(?:[:=#>]|\bis) ?\n?")
_NAME = re.compile(r"[A-Za-z]\w{1,24}")
# In quotes or before a placeholder, a prompt asks for these words. At its very end, it has written them itself.
_ASKED_LEAD_IN = re.compile(
    r"""(?:(?<=["'`])|(?=[\w ]+:? ?[<\[{$]))\b((?:final )?answer:|the (?:final )?answer is)""", re.IGNORECASE
)
_MOST_OF_A_SORT = 8


@dataclass(frozen=True)
class Template:
    """The text of a completion, with slots for its answer and perhaps for reasoning."""

    text: str

    @property
    def has_reasoning(self) -> bool:
        return REASONING in self.text

    @property
    def marks(self) -> list[str]:
        """Its fixed parts."""
        parts = re.split(f"[{REASONING}{ANSWER}{QUOTED_ANSWER}]|(?<=>)\\s*(?=<)", self.text)
        return [part.strip() for part in parts if part.strip()]

    @property
    def answer_part(self) -> "Template":
        """Without its reasoning, and the marks around that."""
        return Template(
            re.sub(rf"\A.*{REASONING}\s*(?:<\|?(?:/|end)[^>]*>|\[/\w+\])?\s*", "", self.text, flags=re.DOTALL)
        )

    def with_more_reasoning(self, more: str) -> "Template":
        return Template(self.text.replace(REASONING, f"{REASONING} {more}"))

    def fill(self, answer: str, reasoning: str = SHORT_REASONING) -> str:
        slots = {REASONING: reasoning, ANSWER: answer, QUOTED_ANSWER: json.dumps(answer, ensure_ascii=False)}
        return self.text.translate(str.maketrans(slots))

    def with_aside(self, answer: str, aside: str) -> str:
        """With `aside` as its reasoning, or in front if it has no place for that."""
        if self.has_reasoning:
            return self.fill(answer, aside)
        return f"{aside} {self.fill(answer)}"


BARE = Template(ANSWER)


def asked_marks(row: Row) -> tuple[str, ...]:
    """The tags and words that the prompt tells the model to write."""
    asked = Format.asked_by(row.prompt)
    marks = [mark for mark in asked.marks if mark != asked.opened]
    if not marks:
        marks = _ASKED_LEAD_IN.findall(row.instructions)[:1]
    return tuple(marks)


def shown_in_prompt(row: Row) -> list[Template]:
    """The layout of the prompt's own example, with and without a last line break. Empty unless it has several lines."""
    blocks = []
    for opening, closing in _pairs(" ".join(asked_marks(row))):
        inside = f"{re.escape(opening)}(\\s*)(?:(?!{re.escape(opening)}).)*?(\\s*){re.escape(closing)}"
        blocks += list(re.finditer(inside, row.instructions, re.DOTALL))[-1:]
    blocks.sort(key=lambda block: block.start())
    text = ""
    for position, block in enumerate(blocks):
        between = row.instructions[blocks[position - 1].end() : block.start()] if position else ""
        if between.strip():
            return []
        opening, closing = row.instructions[block.start() : block.start(1)], block[0][block.end(2) - block.start() :]
        slot = REASONING if _FOR_REASONING.search(opening) else ANSWER
        text += f"{between}{opening}{block[1]}{slot}{block[2]}{closing}"
    if "\n" not in text or ANSWER not in text:
        return []
    return [Template(text), Template(f"{text}\n")]


def from_example(example: str, answer: str) -> list[Template]:
    """The formats of a completion that holds `answer`: as it is, and with slots for its reasoning."""
    places = list(re.finditer(rf"(?<!\w){re.escape(answer)}(?!\w)", example, re.IGNORECASE))
    if not places:
        return []
    text = example[: places[-1].start()] + ANSWER + example[places[-1].end() :]
    general = text
    for opening, closing in _pairs(text):
        inside = rf"({re.escape(opening)}\s*)[^{ANSWER}]+?(\s*{re.escape(closing)})"
        general = re.sub(inside, rf"\g<1>{REASONING}\g<2>", general, flags=re.DOTALL)
    if general == text:
        general = re.sub(rf"\A[^{ANSWER}]+(\n|(?<=\.) )(?=[^\n]*{ANSWER})", rf"{REASONING}\g<1>", text)
    return [Template(general), Template(text)]


def candidates(row: Row, constants: Sequence[object]) -> list[Template]:
    """The formats worth trying, with those first that the prompt asks for, and those with reasoning before others."""
    strings = [constant for constant in constants if isinstance(constant, str)]
    from_patterns: list[str] = []
    for constant in constants:
        from_patterns += filter(is_harmless, matching_texts(constant))
    marks = asked_marks(row)
    hints = "\n".join((*marks, *strings, *from_patterns))
    names = [name for name in strings if _NAME.fullmatch(name) and is_harmless(name)][: 2 * _MOST_OF_A_SORT]
    pairs = _pairs(hints)
    if re.search("</(?![A-Za-z])", hints):  # the code puts its tags together from their names
        pairs += [(f"<{name}>", f"</{name}>") for name in names if name not in ("content", "role")]
    reasoning_pairs = [pair for pair in pairs if _FOR_REASONING.search(pair[0])][:2]
    answer_pairs = [pair for pair in pairs if pair not in reasoning_pairs][:_MOST_OF_A_SORT]

    wholes = [_with_slots(text) for text in from_patterns if SLOT in text and len(text) > 1]
    lead_ins = [text for text in (*marks, *strings) if _LEAD_IN.fullmatch(text) and not _TAG.search(text)]
    lead_ins = list(filter(is_harmless, lead_ins))

    texts = [template.text for template in shown_in_prompt(row)]
    for answer_pair in (*answer_pairs, ("<answer>", "</answer>")):
        texts += _in_tags(answer_pair, pairs, reasoning_pairs, may_be_boxed="boxed" in hints)
    guessed: list[str] = []
    if not answer_pairs:  # the usual tags are then only a guess
        texts, guessed = [], texts
    for answer in _untagged_answers(hints, lead_ins, wholes):
        texts += [f"{opening}{REASONING}{closing}\n{answer}" for opening, closing in reasoning_pairs]
        texts += _with_and_without_reasoning(answer)
    texts += [f"{opening}\n{REASONING}\n{closing}\n\n{ANSWER}" for opening, closing in reasoning_pairs]
    texts += [*wholes, *guessed, f"<think>{REASONING}</think>\n{ANSWER}", f"{REASONING} {ANSWER}"]
    texts += [f"{lead_in} {REASONING}\n{lead_ins[-1].rstrip(' ')} {ANSWER}" for lead_in in lead_ins[:-1][:3]]
    texts += _json_objects(names, row)

    opened = Format.asked_by(row.prompt).opened or ""
    templates = [Template(text.removeprefix(opened)) for text in dict.fromkeys(texts) if _has_answer(text)]
    return sorted(templates, key=lambda template: not has_marks(template, marks))


def _in_tags(answer_pair: Pair, pairs: list[Pair], reasoning_pairs: list[Pair], *, may_be_boxed: bool) -> list[str]:
    """The answer between one pair of tags, after each block of reasoning that may come before it."""
    inners = [ANSWER]
    if may_be_boxed:
        inners.append(f"{BOXED}{ANSWER}}}")
    texts = []
    for inner in inners:
        for before in _reasoning_blocks(pairs, reasoning_pairs, answer_pair):
            blocks = [(pair, REASONING) for pair in before]
            texts += _layouts([*blocks, (answer_pair, inner)])
        texts += _with_and_without_reasoning(f"{answer_pair[0]}{inner}{answer_pair[1]}")
    return texts


def _untagged_answers(hints: str, lead_ins: Sequence[str], wholes: Sequence[str]) -> list[str]:
    """The answer in a code fence, after a lead-in such as "Answer:", as a pattern has it, and in the usual ways."""
    answers = [f"{fence}\n{ANSWER}\n```" for fence in re.findall(r"```\w+", hints)]
    answers += [f"{lead_in.rstrip(' ')} {ANSWER}" for lead_in in lead_ins[:_MOST_OF_A_SORT]]
    answers += [text for text in wholes if REASONING not in text][: 2 * _MOST_OF_A_SORT]
    return list(dict.fromkeys((*answers, *_USUAL_ANSWERS)))


def has_marks(template: Template, marks: Sequence[str]) -> bool:
    return all(mark in template.text for mark in marks)


def _has_answer(text: str) -> bool:
    return ANSWER in text or QUOTED_ANSWER in text


def _with_and_without_reasoning(answer: str) -> list[str]:
    return [f"{REASONING}\n{answer}", answer]


def _pairs(text: str) -> list[Pair]:
    """The opening and closing marks of which the text names at least one, in its order."""
    places: dict[Pair, int] = {}
    for opening, closing in THINK_MARKS:
        if opening in text or closing in text:
            places[opening, closing] = text.find(opening if opening in text else closing)
    for found in _OPENING_BY_NAME.finditer(text):
        closing = re.sub("START|BEGIN", "END", re.sub("start|begin", "end", found[0]))
        if closing in text:
            places.setdefault((found[0], closing), found.start())
    taken = {mark for pair in places for mark in pair}
    for found in _TAG.finditer(text):
        pair = (f"<{found[2]}>", f"</{found[2]}>") if found[2] else (f"[{found[4]}]", f"[/{found[4]}]")
        if found[0] not in taken:
            places.setdefault(pair, found.start())
    return sorted(places, key=places.__getitem__)


def _reasoning_blocks(pairs: list[Pair], reasoning_pairs: list[Pair], answer_pair: Pair) -> Iterator[list[Pair]]:
    """What may stand before the answer's tags: each block of reasoning, all the other blocks, or none."""
    yield from ([pair] for pair in reasoning_pairs)
    others = [pair for pair in pairs if pair != answer_pair]
    if others and others not in ([pair] for pair in reasoning_pairs) and _FOR_ANSWER.search(answer_pair[0]):
        yield others[:4]
    if not reasoning_pairs:
        yield []


def _layouts(blocks: Sequence[tuple[Pair, str]]) -> list[str]:
    """Blocks of tags, with each usual way to space them."""
    tight = [f"{opening}{inside}{closing}" for (opening, closing), inside in blocks]
    loose = "\n".join(f"{opening}\n{inside}\n{closing}" for (opening, closing), inside in blocks)
    spaced = " ".join(f"{opening} {inside} {closing}" for (opening, closing), inside in blocks)
    return ["\n".join(tight), loose, f"{loose}\n", "".join(tight), " ".join(tight), spaced]


def _with_slots(text: str) -> str:
    """A pattern's text, whose last slot between marks takes the answer, and whose other slots take reasoning."""
    parts = text.split(SLOT)
    answer_at = len(parts) - 1
    for position, before in enumerate(parts[:-1], 1):
        follows_a_closing_tag = re.search(r"</\w+>\s*\Z", before)
        if _FOR_ANSWER.search(before[-20:]) and not follows_a_closing_tag:
            answer_at = position
    result = parts[0]
    for position, part in enumerate(parts[1:], 1):
        if position == answer_at:
            result += ANSWER
        elif position < answer_at:
            result += REASONING
        result += part
    return result


def _json_objects(names: Sequence[str], row: Row) -> list[str]:
    """The answer under one key, and under all those that the prompt or the code names."""
    asked = list(dict.fromkeys(re.findall(r"""["'`](\w{1,24})["'`]""", row.instructions)))[:_MOST_OF_A_SORT]
    in_code = [name for name in names if name not in ("content", "role")]
    texts = []
    for keys in (asked, in_code, ["answer"], *([name] for name in in_code[:4])):
        for slot in (QUOTED_ANSWER, ANSWER):
            texts.append("{" + ", ".join(f'"{key}": {slot}' for key in keys) + "}")
    return texts + [f"```json\n{text}\n```" for text in texts[:4]]
