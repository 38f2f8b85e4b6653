"""The words of a name, however it is spelt: `avg_reward`, `avgReward`, `Avg Reward` or `reward/avg (%)`."""

import re
from functools import lru_cache

# An acronym, a capitalised or plain word, a number, or a word of another script. Digits stay with the word before.
_WORD = re.compile(r"[A-Z]+s?(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+|[^\W\dA-Za-z_]+")


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """In lower case, in their order, and without what parts them: `KLDiv/p95` gives kl, div and p95."""
    return tuple(word.lower() for word in _WORD.findall(name))
