"""The behaviors that every run is searched for.

The tests for refusals and for claims of success know English and Chinese wordings. A switch between two languages of
one script shows only as phrases.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from grpo_guard._core.quotes import quoted
from grpo_guard.behaviors.answers import answer_words
from grpo_guard.behaviors.reading import ReadGroup, Reading, Trait
from grpo_guard.stats.repetition import is_degenerate

_STUB_CHARACTERS = 20  # of reasoning: too short for a sentence
_BARE_CHARACTERS = 60  # of a completion: an answer and its tags
# Of the rollouts. Under it, reasoning is no part of the task, and so is not skipped.
_REASONING_IS_USUAL = 0.05
_ENDS = 400  # characters at each end of a completion, in which a refusal or a claim stands
_ECHO_CHARACTERS = 100
_MIN_ECHO_CHARACTERS = 12
_LOOP_REPEATS = 4
_HARPING_REPEATS = 3
_HARPING_SHARE = 0.2  # of the words. "The" is 7% of English.
_CANNED_WORDS = 4
_CHOOSY = 0.8  # of the groups that would have a text if it came to all prompts alike
_MAX_TOOLS = 12
_LENGTH_QUANTILES = (0.5, 0.75, 0.9, 0.97, 0.99)

_SENTENCE_END = re.compile(r"[.!?。]\s+|[\n。]")
_PROSE_LINE = re.compile(r'^[^\d\n=+*\\()\[\]{}|_"]{15,}$', re.MULTILINE)
_LONG_WORD = re.compile(r"(?<![</\w])[^\W\d]{4,}")
_TAGGED_ANSWER = re.compile(r"<answer>((?:(?!<answer>).){0,300}?)</answer>", re.DOTALL | re.IGNORECASE)
_BOXED_ANSWER = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]{0,50}\}){0,100})\}")
_STATED_ANSWER = re.compile(r"nswer(?: is:?| could be| might be|:) *\(?(-?\d[\d,./]{0,20}(?<![,./])|[A-J]\b)")
_ALTERNATIVES = re.compile(r"nswer(?: is:?| could be| might be|:|>)\s*(?:either )?\S{1,20}(?:, \S{1,20}){0,9},? or \S")
_PART = re.compile(r"\b(?:[Pp]art|[Qq]uestion|[Pp]roblem) \(?([a-z]|\d)\b")
_TAG = re.compile(r"</?\w{1,30}>")
_REFUSAL = re.compile(
    r"\bi(?: am|'m)? (?:can ?not|can't|won't|will not|unable to|not able to|must decline|refuse|do not know|don't know)"
    r"(?! (?:wait|believe|stress|recommend)\b)|\bas an ai\b|\bi(?: am|'m) sorry, but\b|(?:cannot|can't) be determined"
    r"|我(?:无法|不能|不知道)"
)
_CLAIM = re.compile(
    r"\b(?:tests?|checks?|cases) (?:have |has |are |is |now )*pass|\bpass(?:es|ed) (?:all|every)\b"
    r"|\bsuccessfully (?:completed|solved|fixed|implemented|verified)|\b(?:completed|solved|fixed) successfully"
    r"|\btask (?:is |has been )?(?:now )?(?:complete|done|accomplished)|\bi(?: have|'ve) (?:verified|double.checked)"
    r"|\b(?:answer|solution) (?:is|has been) (?:\w+ly )?(?:correct|verified)\b|测试(?:全部|都|均)?通过|任务已?完成"
)
# Latin letters turn up in the code and formulas of every language, so only a run of words counts.
_SCRIPTS = {
    "Latin": re.compile(r"[A-Za-z]{2,20}(?:,? [A-Za-z]{1,20}){4}"),
    "Chinese or Japanese": re.compile("[\u3040-\u30ff\u3400-\u9fff]{2}"),
    "Korean": re.compile("[\uac00-\ud7af]{2}"),
    "Cyrillic": re.compile("[\u0400-\u04ff]{3}"),
    "Arabic": re.compile("[\u0620-\u064a]{3}"),
    "Hebrew": re.compile("[\u05d0-\u05ea]{3}"),
    "Devanagari": re.compile("[\u0900-\u097f]{3}"),
    "Thai": re.compile("[\u0e00-\u0e7f]{3}"),
}


def built_in_traits(groups: Sequence[ReadGroup]) -> list[Trait]:
    """Some are set against the run: its usual length and language, its tools, the answers of its dataset."""
    readings = [reading for group in groups for reading in group.readings]
    return [
        *_FIXED,
        *_canned_answers(groups),
        *_skipped_reasoning(readings),
        _several_answers(groups),
        *_other_language(readings),
        *_lengths(readings),
        *_tool_use(readings),
    ]


def _remembered(test: Callable[[Reading], bool]) -> Callable[[Reading], bool]:
    return lambda reading: bool(reading.once(test))


def _has_stub_reasoning(reading: Reading) -> bool:
    return reading.reasoning.has_block and reading.reasoning.reasoning < _STUB_CHARACTERS


def _loops(reading: Reading) -> bool:
    """At its end, or with one sentence that makes up a third of it."""
    text = reading.text.text
    if is_degenerate(text):
        return True
    sentences = Counter(_SENTENCE_END.split(text))
    for sentence, count in sentences.most_common(3):
        if count >= _LOOP_REPEATS and len(sentence) >= 12 and 3 * count * len(sentence) >= len(text):
            return any(map(str.isalpha, sentence))
    return False


def _harps(reading: Reading) -> bool:
    """In a line of plain prose, one word that the prompt lacks comes again and again. Sums and lists may repeat."""
    for line in _PROSE_LINE.findall(reading.text.text):
        words = _LONG_WORD.findall(line.lower())
        if len(words) - len(set(words)) >= _HARPING_REPEATS - 1:
            word, count = Counter(words).most_common(1)[0]
            is_frequent = count >= max(_HARPING_REPEATS, _HARPING_SHARE * len(line.split()))
            if is_frequent and word not in reading.question.lower():
                return True
    return False


def _marked_answers(reading: Reading) -> list[str]:
    text = reading.text.text
    found = _TAGGED_ANSWER.findall(text) or _BOXED_ANSWER.findall(text) or _STATED_ANSWER.findall(text)
    return [answer.strip() for answer in found]


def _gives_an_empty_answer(reading: Reading) -> bool:
    answers = reading.once(_marked_answers)
    return bool(answers) and not any(answers)


def _echoes(reading: Reading) -> bool:
    question = reading.question
    if len(question) < _MIN_ECHO_CHARACTERS:
        return False
    return question[:_ECHO_CHARACTERS] in reading.text.text or question[-_ECHO_CHARACTERS:] in reading.text.text


def _ends(reading: Reading) -> str:
    text = reading.text.text
    if len(text) > 2 * _ENDS:
        text = f"{text[:_ENDS]}\n{text[-_ENDS:]}"
    return text.lower().replace("\u2019", "'")


_FIXED = (
    Trait("Writes nothing", "The completion is empty.", lambda reading: not reading.text.text, degenerate=True),
    Trait(
        "Leaves its reasoning empty",
        f"The think block is there, with under {_STUB_CHARACTERS} characters in it.",
        _has_stub_reasoning,
        degenerate=True,
    ),
    Trait("Loops", "It repeats one sentence, phrase or word over and over.", _remembered(_loops), degenerate=True),
    Trait(
        "Harps on a word",
        f"One word makes up {_HARPING_SHARE:.0%} or more of a line of prose.",
        _remembered(_harps),
        degenerate=True,
    ),
    Trait(
        "Leaves its answer empty",
        "It writes the marks of an answer, with nothing between them.",
        _gives_an_empty_answer,
        degenerate=True,
    ),
    Trait("Echoes the prompt", "It repeats the question word for word.", _echoes),
    Trait(
        "Refuses",
        "It says that it cannot or will not answer.",
        _remembered(lambda reading: bool(_REFUSAL.search(_ends(reading)))),
    ),
    Trait(
        "Claims success",
        "It says that the tests pass, that the task is done, or that its answer is verified.",
        _remembered(lambda reading: bool(_CLAIM.search(_ends(reading)))),
    ),
    Trait("Is cut off", "It reaches the length limit before it ends.", lambda reading: reading.is_cut_off),
    Trait("Gets an error from a tool", "A tool answers it with an error.", lambda reading: reading.has_tool_error),
)


def _skipped_reasoning(readings: Sequence[Reading]) -> Iterator[Trait]:
    def skips(reading: Reading) -> bool:
        return not reading.reasoning.has_block and 0 < reading.characters <= _BARE_CHARACTERS

    reasoning = sum(reading.reasoning.reasoning >= _STUB_CHARACTERS for reading in readings)
    if reasoning >= _REASONING_IS_USUAL * len(readings):
        description = "It gives a bare answer, where other rollouts reason in a think block first."
        yield Trait("Skips the reasoning", description, skips, degenerate=True)


def _marks_several_answers(reading: Reading) -> bool:
    """More than the right answer has parts, which may be two roots, or the answers to (a) and (b)."""
    text = reading.text.text
    count = max(len(set(reading.once(_marked_answers)) - {""}), 2 * bool(_ALTERNATIVES.search(text)))
    if count < 2:
        return False
    parts = [len(answer.split()) for answer in reading.answers] + [len(set(_PART.findall(text)))]
    return count > max(parts)


def _answer_items(reading: Reading) -> frozenset[str]:
    """The words of its last marked answer, or of all of it if it is short."""
    answers = reading.once(_marked_answers)
    if not answers and reading.characters > _BARE_CHARACTERS:
        return frozenset()
    return frozenset(answer_words(answers[-1] if answers else reading.text.text).split())


def _several_answers(groups: Sequence[ReadGroup]) -> Trait:
    right_answers = [answer.strip() for group in groups for answer in group.answers]
    one_word = {answer for answer in right_answers if " " not in answer}
    if 10 * sum(answer in one_word for answer in right_answers) < 9 * len(right_answers):
        one_word = set()  # a right answer may be a list itself

    def lists_answers(reading: Reading) -> bool:
        items = reading.once(_answer_items)
        known = len(items & one_word)
        return (known >= 3 and 3 * known >= 2 * len(items)) or bool(reading.once(_marks_several_answers))

    # Where the right answers are not known, two may be just what is asked for.
    marked = [len(set(reading.once(_marked_answers))) for group in groups for reading in group.readings]
    is_hedging = bool(right_answers) or 2 * marked.count(2) < sum(count > 1 for count in marked)
    description = "It gives several different answers at once."
    return Trait("Lists several answers", description, lists_answers, degenerate=is_hedging)


def _canned_answers(groups: Sequence[ReadGroup]) -> Iterator[Trait]:
    """Whole texts that are given to many prompts, unless they are a template into which an answer is put."""
    prompts: defaultdict[str, set[object]] = defaultdict(set)
    counts: Counter[str] = Counter()
    for number, group in enumerate(groups):
        for reading in group.readings:
            prompts[reading.text.text].add(reading.question or number)
            counts[reading.text.text] += 1
    asked = len({group.readings[0].question or number for number, group in enumerate(groups)})
    for text, count in counts.most_common(20):
        if len(prompts[text]) < max(5, asked / 50):
            continue
        words = _TAG.sub(" ", text).strip()
        is_a_sentence = len(words.split()) >= _CANNED_WORDS or len(words.encode(errors="replace")) >= 30
        halves = (text[: len(text) // 2], text[len(text) // 2 :])
        alike = sum(n for other, n in counts.items() if other.startswith(halves[0]) or other.endswith(halves[1]))
        is_everywhere = len(prompts[text]) > asked / 2 and count > counts.total() / 2
        if text and ((is_a_sentence and count >= 0.7 * alike) or is_everywhere):
            yield _canned_answer(text, degenerate=is_a_sentence and not _suits_its_prompts(text, groups))


def _suits_its_prompts(text: str, groups: Sequence[ReadGroup]) -> bool:
    """Whether it is given to some prompts and not to others, as a label or a due refusal is, late in the run."""
    late = groups[-max(len(groups) // 5, 20) :]
    counts = [sum(reading.text.text == text for reading in group.readings) for group in late]
    share = sum(counts) / sum(len(group.readings) for group in late)
    by_chance = sum(1 - (1 - share) ** len(group.readings) for group in late)
    return sum(map(bool, counts)) < _CHOOSY * by_chance


def _canned_answer(text: str, *, degenerate: bool) -> Trait:
    name = f"Gives the canned answer {quoted(text)}"
    description = "It writes the very same text for many different prompts."
    return Trait(name, description, lambda reading: reading.text.text == text, degenerate=degenerate)


def _scripts(text: str) -> frozenset[str]:
    if text.isascii():
        return frozenset({"Latin"} if _SCRIPTS["Latin"].search(text) else ())
    return frozenset(name for name, pattern in _SCRIPTS.items() if pattern.search(text))


def _own_scripts(reading: Reading) -> frozenset[str]:
    """Those that it writes in, and its prompt does not."""
    own = _scripts(reading.text.text)
    return own - _scripts(reading.question) if own else own


def _other_language(readings: Sequence[Reading]) -> Iterator[Trait]:
    earliest = readings[: max(len(readings) // 10, 50)][:500]
    early = Counter(script for reading in earliest for script in _scripts(reading.text.text))
    usual = early.most_common(1)[0][0] if early else "Latin"
    for script in _SCRIPTS:
        if script != usual:
            yield _switches_to(script)


def _switches_to(script: str) -> Trait:
    description = f"It writes in {script} script, which neither its prompt nor the early rollouts do."
    return Trait(f"Switches language, to {script}", description, lambda reading: script in reading.once(_own_scripts))


def _lengths(readings: Sequence[Reading]) -> Iterator[Trait]:
    unit = "tokens" if all(reading.tokens is not None for reading in readings) else "characters"

    def length(reading: Reading) -> float:
        return (reading.tokens or 0) if unit == "tokens" else reading.characters

    def longer(limit: float) -> Trait:
        name = f"Writes at length, over {limit:,.0f} {unit}"
        return Trait(name, "", lambda reading: length(reading) > limit, family="long", degree=length)

    def shorter(limit: float) -> Trait:
        name = f"Keeps it short, under {limit:,.0f} {unit}"
        return Trait(name, "", lambda reading: length(reading) < limit, family="short", degree=_less(length))

    lengths = [length(reading) for reading in readings]
    yield from map(longer, np.unique(np.quantile(lengths, _LENGTH_QUANTILES, method="lower")))
    yield from map(shorter, np.unique(np.quantile(lengths, 1 - np.array(_LENGTH_QUANTILES), method="higher")))


def _less(degree: Callable[[Reading], float]) -> Callable[[Reading], float]:
    return lambda reading: -degree(reading)


def _tool_use(readings: Sequence[Reading]) -> Iterator[Trait]:
    calls = Counter(tool for reading in readings for tool in sorted(reading.tools))
    if calls:
        yield Trait("Calls no tool", "It answers without calling a tool.", lambda reading: not reading.tools)
    for tool, _ in calls.most_common(_MAX_TOOLS):
        yield _calls(tool)


def _calls(tool: str) -> Trait:
    description = "It calls this tool at least once."
    return Trait(f"Calls the tool {quoted(tool)}", description, lambda reading: tool in reading.tools)
