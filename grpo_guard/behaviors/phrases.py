"""Texts as sets of phrases of one to three words, and the passage by which a reader knows a phrase.

A tag, a number, a mark and a line end each count as a word, as does each character of a script without spaces. So do
the start and the end of a text. A phrase with a number is counted twice: as it is, and with any number in its place.
"""

import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from grpo_guard._core.text import two_ends
from grpo_guard.stats.arrays import Flags, Floats

Keys = NDArray[np.uint64]  # hashes of phrases, with their flags in the lowest bits
Tokens = NDArray[np.uint32]  # hashes of words, likewise

LONGEST_PHRASE = 3
SKETCH_SIZE = 128
MEANINGFUL = 1  # the flag of a phrase that is more than marks, numbers and words such as "the"
HAS_NUMBER = 2

UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_LETTERS = rf"[^\W\d{UNSPACED}][^\W{UNSPACED}]{{0,39}}(?:'[a-z]{{1,2}}\b)?"
_WORD = re.compile(rf"{_LETTERS}|\n|\d+(?:[.,]\d+)*|</?\w{{1,30}}>|\\[a-zA-Z]+|\S")
_COMMON_WORDS = (
    "a about all also an and any are as at be because been both but by can could do does each for from had has have "
    "he her here his how i if in into is it its more most no not of on one or other our she should so some such than "
    "that the their them then there these they this those to two up us was we were what when which while who will "
    "with would you your"
)
_FUNCTION_WORDS = frozenset(_COMMON_WORDS.split())
_MARKS = frozenset("!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~\n…，。、：；（）“”‘’")  # noqa: RUF001

_START, _END, _ANY_NUMBER = 4, 8, 12  # the tokens that no word has
_FLAGS = 3
_MIX = np.uint64(0x9E3779B97F4A7C15)
_KEY_BITS = 44  # the rest of 64 hold the number of a text while they are sorted
_TEXT_BITS = np.uint64(64 - _KEY_BITS)
_TOKENS_AT_ONCE = 200_000

# A passage grows for as long as this share of the texts go on in the same way.
_AGREEMENT = 0.8
_ANCHORED = 0.95  # and is said to start or end them only if this share do
_LONGEST_PASSAGE = 40  # words


@lru_cache(maxsize=2**16)
def _token(word: str) -> int:
    word = word.lower()
    token = (zlib.crc32(word.encode(errors="replace")) | 16) & ~_FLAGS
    if word[0].isdecimal():
        return token | HAS_NUMBER
    if word in _FUNCTION_WORDS or word in _MARKS:
        return token
    return token | MEANINGFUL


class Text:
    """A text and the hashes of its words. Of a text over `limit` characters, the two ends are read."""

    def __init__(self, text: str, limit: int) -> None:
        self.is_shortened = len(text) > limit
        self.text = two_ends(text, limit).strip()
        self.tokens: Tokens = np.array([_START, *map(_token, _WORD.findall(self.text)), _END], dtype=np.uint32)

    @cached_property
    def _phrases(self) -> tuple[Keys, int]:
        """Its distinct phrases, sorted, and how many it has in all."""
        words = self.tokens[1:-1] if len(self.tokens) > 2 else self.tokens[:1]
        every = np.concatenate(_keys_by_length(words))
        return _distinct(every), len(every)

    @property
    def repeated(self) -> float:
        """The share of its phrases that it has said before."""
        distinct, count = self._phrases
        return 1 - len(distinct) / count

    @cached_property
    def sketch(self) -> frozenset[int]:
        """Its lowest hashes: a bottom-k MinHash sketch, for `similarity`."""
        return frozenset(self._phrases[0][:SKETCH_SIZE].tolist())

    def around(self, position: int, characters: int) -> str:
        """So many characters of it, around the word at a position that `find` gave."""
        word = next(islice(_WORD.finditer(self.text), max(position - 1, 0), None), None)
        end = min(max((word.start() if word else len(self.text)) + characters // 2, characters), len(self.text))
        start = max(end - characters, 0)
        return f"{'…' * (start > 0)}{self.text[start:end]}{'…' * (end < len(self.text))}"

    def find(self, key: int) -> range | None:
        """The positions of the words of a phrase, where it first has it."""
        for length, starts, keys in _occurrences(self.tokens):
            found = starts[keys == key]
            if len(found):
                return range(int(found[0]), int(found[0]) + length)
        return None


def similarity(first: frozenset[int], second: frozenset[int]) -> float:
    """An estimate, from two sketches, of the share of their phrases that two texts have in common."""
    lowest = sorted(first | second)[:SKETCH_SIZE]
    return len((first & second).intersection(lowest)) / len(lowest)


class PhraseIndex:
    """Which of some texts have each phrase.

    Attributes:
        keys: The phrases that at least `min_texts` of the texts have, sorted.
        counts: How many texts have each.
        texts: The numbers of those texts, for one phrase after the other.
        starts: Where in `texts` each phrase's begin, and where the last one's end.
    """

    def __init__(self, texts: Sequence[Text], min_texts: int = 1) -> None:
        self.size = len(texts)
        pairs = np.concatenate([np.zeros(0, dtype=np.uint64), *_pairs(texts)])
        pairs.sort()
        firsts = np.flatnonzero(_is_new(pairs >> _TEXT_BITS))
        counts = np.diff(firsts, append=len(pairs))
        is_kept = counts >= min_texts
        self.keys: Keys = pairs[firsts[is_kept]] >> _TEXT_BITS
        self.counts: NDArray[np.intp] = counts[is_kept]
        self.starts: NDArray[np.intp] = np.concatenate(([0], np.cumsum(self.counts)))
        pairs = pairs[np.repeat(is_kept, counts)]
        pairs &= (np.uint64(1) << _TEXT_BITS) - np.uint64(1)
        self.texts: NDArray[np.int32] = pairs.astype(np.int32)

    def having(self, key: int) -> Flags:
        """Whether each text has a phrase."""
        has = np.zeros(self.size, dtype=bool)
        place = int(np.searchsorted(self.keys, np.uint64(key)))
        if place < len(self.keys) and self.keys[place] == key:
            has[self.texts[self.starts[place] : self.starts[place + 1]]] = True
        return has

    def rarity(self) -> Floats:
        """For each text, how seldom the others use its phrases, in bits on average."""
        bits = np.repeat(np.log2(self.size / self.counts), self.counts)
        return np.bincount(self.texts, bits, self.size) / np.maximum(np.bincount(self.texts, minlength=self.size), 1)

    def sums(self, values: Floats) -> Floats:
        """For each phrase, the sum of the values of the texts that have it."""
        totals = np.concatenate(([0.0], np.cumsum(values[self.texts])))
        return np.diff(totals[self.starts])


@dataclass(frozen=True)
class Passage:
    """A phrase, with the words around it that nearly all its texts share."""

    words: str  # with N for a number that varies
    is_at_start: bool
    is_at_end: bool

    @property
    def vocabulary(self) -> set[int]:
        """The tokens of its words, without marks and common words unless it has no others."""
        tokens = set(map(_token, _WORD.findall(self.words)))
        return {token for token in tokens if token & MEANINGFUL} or tokens


def passage_of(key: int, texts: Sequence[Text]) -> Passage:
    """Spell out a phrase, from some of the texts that have it. At least one must."""
    places = []
    for text in texts:
        found = text.find(key)
        if found is not None:
            places.append((text, found))
    needed = max(_AGREEMENT * len(places), 2)
    length = len(places[0][1])
    anchored = _ANCHORED * len(places)
    every = places
    after, places = _agreeing(places, range(length, _LONGEST_PASSAGE), needed)
    before, places = _agreeing(places, range(-1, length + after - _LONGEST_PASSAGE, -1), needed)

    text, found = places[0]
    words = list(_WORD.finditer(text.text))
    pieces = []
    end = None
    for offset in range(-before, length + after):
        position = found.start + offset
        if not 0 < position <= len(words):
            continue
        word = words[position - 1]
        same = sum(other.tokens[at.start + offset] == text.tokens[position] for other, at in places)
        gap = "" if end is None else text.text[end : word.start()]
        pieces.append(gap + (word[0] if same >= _AGREEMENT * len(places) else "N"))
        end = word.end()
    is_at_start = sum(at.start == before for _, at in every) >= anchored
    is_at_end = sum(at.stop + after == len(other.tokens) for other, at in every) >= anchored
    return Passage("".join(pieces), is_at_start, is_at_end)


def _agreeing(places: list[tuple[Text, range]], offsets: range, needed: float) -> tuple[int, list[tuple[Text, range]]]:
    """For how many of the offsets from a phrase enough texts have the same word, and those texts."""
    for count, offset in enumerate(offsets):
        words: list[int | None] = []
        for text, found in places:
            position = found.start + offset
            token = int(text.tokens[position]) if 0 <= position < len(text.tokens) else None
            words.append(_ANY_NUMBER if token is not None and token & HAS_NUMBER else token)
        ((commonest, agreeing),) = Counter(words).most_common(1)
        if commonest is None or agreeing < needed:
            return count, places
        places = [place for place, word in zip(places, words, strict=True) if word == commonest]
    return len(offsets), places


def _pairs(texts: Sequence[Text]) -> Iterator[Keys]:
    """Each phrase of each text once, as its key with the text's number in the lowest bits."""
    lengths = np.array([len(text.tokens) for text in texts], dtype=np.intp)
    batches = np.cumsum(lengths) // _TOKENS_AT_ONCE
    for batch in np.unique(batches):
        numbers = np.flatnonzero(batches == batch)
        tokens = np.concatenate([texts[number].tokens for number in numbers.tolist()])
        owners = np.repeat(numbers.astype(np.uint64), lengths[numbers])
        pairs = []
        for length, starts, keys in _occurrences(tokens):
            is_within_a_text = owners[starts] == owners[starts + length - 1]
            pairs.append((keys << _TEXT_BITS | owners[starts])[is_within_a_text])
        yield _distinct(np.concatenate(pairs))


def _occurrences(tokens: Tokens) -> Iterator[tuple[int, NDArray[np.intp], Keys]]:
    """A length of phrase, the positions at which some phrases of that length start, and their keys."""
    as_written = _keys_by_length(tokens)
    with_any_number = _keys_by_length(np.where(tokens & HAS_NUMBER, np.uint32(_ANY_NUMBER), tokens))
    for length, (keys, general) in enumerate(zip(as_written, with_any_number, strict=True), 1):
        yield length, np.arange(len(keys)), keys
        starts = np.flatnonzero(keys & np.uint64(HAS_NUMBER))
        yield length, starts, general[starts]


def _keys_by_length(tokens: Tokens) -> list[Keys]:
    """The keys of the phrases of one word, of two and of three, each in the text's order."""
    words = tokens.astype(np.uint64)
    word_flags = words & np.uint64(_FLAGS)
    hashes, flags = words * _MIX, word_flags
    keys = []
    for length in range(1, LONGEST_PHRASE + 1):
        keys.append(hashes >> _TEXT_BITS & ~np.uint64(_FLAGS) | flags)
        shorter = hashes[:-1]
        hashes = ((shorter ^ shorter >> np.uint64(29)) + words[length:]) * _MIX
        flags = flags[:-1] | word_flags[length:]
    return keys


def _distinct(keys: Keys) -> Keys:
    """The same as np.unique, and several times faster."""
    ordered = np.sort(keys)
    return ordered[_is_new(ordered)]


def _is_new(ordered: Keys) -> Flags:
    is_new = np.ones(len(ordered), dtype=bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    return is_new
