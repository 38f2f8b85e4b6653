"""The words of a name, however it is spelt: `avg_reward`, `avgReward`, `Avg Reward` or `reward/avg (%)`."""

import re
from functools import lru_cache

# An acronym, a capitalised or plain word, a number, or a word of another script. Digits stay with the word before.
_WORD = re.compile(r"[A-Z]+s?(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+|[^\W\dA-Za-z_]+")

# Chinese has no spaces between its words, so the few that name a metric are looked for inside a name.
_CHINESE = {
    "奖励": "reward",
    "平均": "mean",
    "均值": "mean",
    "标准差": "std",
    "最大": "max",
    "最小": "min",
    "最佳": "best",
    "总": "total",
    "步骤": "step",
    "步数": "step",
    "迭代": "iteration",
    "损失": "loss",
    "散度": "divergence",
    "熵": "entropy",
    "长度": "length",
    "学习率": "lr",
    "准确率": "accuracy",
    "格式": "format",
    "训练": "train",
    "验证": "val",
    "评估": "eval",
}
_CHINESE_WORD = re.compile("|".join(_CHINESE))


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """In lower case, in their order, and without what parts them: `KLDiv/p95` gives kl, div and p95."""
    name = _CHINESE_WORD.sub(lambda word: f" {_CHINESE[word[0]]} ", name)
    return tuple(word.lower() for word in _WORD.findall(name))
