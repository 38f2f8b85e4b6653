"""Decides which column of a dump is the completion, the reward, the step and so on, from names and a sample."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from grpo_guard._core.json_values import as_text, is_chat
from grpo_guard._core.text import first_few
from grpo_guard.ingest.dumps import vocabulary
from grpo_guard.ingest.dumps.flatten import OUTER, SIBLINGS, Leaf, name_in_file
from grpo_guard.ingest.dumps.values import is_number, is_number_list, is_step_label, whole_number
from grpo_guard.ingest.mapping import NameMap, flags_for
from grpo_guard.ingest.metadata import LogError

Rank = Callable[[str], vocabulary.Rank]

# A column that no word names is taken for the completions if its texts are at least this long, on average.
_PROSE_CHARACTERS = 40
_NAMES_SHOWN = 12
_DATE = re.compile(r"\W?\d{2,4}[-/.]\d\d[-/.]\d")
_TRAINER_WORDS = ("loss", "kl", "grad", "lr", "learning", "entropy")
# By the trainer that writes them: the columns that its dump always has.
_SIGNATURES = {
    "trl": {"prompt", "completion", "advantage"},
    "ms-swift": {"prompt", "completion", "advantages"},
    "verl": {"input", "output", "score", "step"},
}


class NoDump(LogError):
    """A file holds no rollouts that can be told. It may be a log.

    Attributes:
        hint: The same message where it looks much like a dump, and else nothing.
    """

    def __init__(self, problem: str, *, is_near_miss: bool = False) -> None:
        super().__init__(problem)
        self.hint = problem if is_near_miss else ""


@dataclass(frozen=True)
class Layout:
    """The name under which a dump has each thing. None where it lacks that."""

    completion: str | None
    reward: str | None  # the total
    prompt: str | None = None
    step: str | None = None
    group: str | None = None
    advantage: str | None = None
    length: str | None = None
    truncated: str | None = None
    split: str | None = None
    epoch: str | None = None  # a count that rises where the step starts again
    rank: str | None = None  # of the process that wrote a row
    # Where each reward function writes a row of its own: the function's name, and what it gave.
    function: str | None = None
    score: str | None = None
    sums_a_list: bool = False  # whether the total is written as its parts, by token, by turn or by function
    repeats_prompt: bool = False  # whether the completion's column has the prompt before it
    framework: str = ""  # the trainer whose dump has these columns
    # As TRL and ms-swift write it at each log: the last round, with a column for each function, and no total.
    is_table_of_functions: bool = False
    has_metrics: bool = False  # whether the rollouts stand in the rows of a log

    def taken(self) -> dict[str, str]:
        """The names, by what each is taken for."""
        return {field: name for field, name in vars(self).items() if isinstance(name, str) and field != "framework"}


def choose_layout(leaves: Sequence[Leaf], names: NameMap, *, one_step: bool, is_trls_file: bool = False) -> Layout:
    """Raises NoDump for what may be a log, and LogError for a dump that cannot be read without guessing.

    Args:
        leaves: The first of a file.
        names: The user's choices, which win.
        one_step: Whether the file's name or folder gives its step.
        is_trls_file: Whether the file is named as TRL names its completions.
    """
    sample = _Sample(leaves, names)
    framework = _framework(sample, is_trls_file=is_trls_file)
    prompt = _prompt(sample)
    step = _step(sample, prompt, one_step=one_step)
    group = _group(sample, step)
    has_metrics = any(vocabulary.has_any(name, _TRAINER_WORDS) for name in sample.own)
    shared = step or prompt or group
    is_one_a_step = len(leaves) > 1 and not one_step and not (shared and sample.peers([shared]))
    # The rows of a log with several runs share their steps too, but not with their neighbours.
    is_sorted_by_prompt = any(sample.comes_in_runs(name) for name in (prompt, group) if name)
    is_one_a_step |= step is not None and sample.mostly_rises(step) and not is_sorted_by_prompt
    if has_metrics and is_one_a_step and not sample.mapped("completion"):
        raise NoDump("it has one row for each step, as a log has.")
    peers = [] if is_one_a_step else sample.peers([name for name in (step, prompt, group) if name])
    completion = _completion(sample, peers, taken=(prompt, group))
    is_table_of_functions = framework in ("trl", "ms-swift") or _is_table_of_functions(sample)
    reward, is_scored = _reward(sample, framework)
    is_scored = is_scored or is_table_of_functions
    if not is_scored and completion and peers and (step or one_step) and (prompt or group):
        reward = _verdict(sample)
        is_scored = reward is not None
    summed = None if is_scored or not (completion and prompt and peers) else _list_of_scores(sample)
    if summed or (reward and all(map(is_number_list, sample.values(reward)))):
        reward = summed = summed or reward
        is_scored = True
    function = _function(sample, completion) if reward else None
    # In a table of functions every float is a score, even one that is called `length`.
    kinds = (bool, int, str) if is_table_of_functions else (bool, int, str, float)

    if not is_scored:
        numbers = _listed(sample.named(lambda name: name != step, is_number))
        hint = f" Its numbers are {numbers}. Name the reward with --map reward=NAME." if numbers else ""
        raise NoDump(f"no column is a rollout's reward.{hint}", is_near_miss=bool(completion and prompt))
    if completion is None and not ((step or one_step) and (prompt or group) and peers and not has_metrics):
        texts = _listed(sample.named(lambda name: name != prompt, _is_text))
        hint = f" Its texts are {texts}. Name it with --map completion=NAME." if texts else ""
        raise NoDump(f"no column is a completion.{hint}")

    return Layout(
        completion,
        None if function else reward,
        prompt,
        step,
        group,
        advantage=sample.best("advantage", vocabulary.advantage_rank, is_number),
        length=_length(sample, completion, kinds),
        truncated=sample.best("truncated", vocabulary.truncated_rank, lambda value: type(value) in (bool, int, str)),
        split=sample.best("split", _named("split", "mode", "phase", "stage", "is_eval", "is_validation"), _is_label),
        epoch=sample.best(
            "epoch", lambda name: None if name == name_in_file(step or "") else _outer_count(name), _is_count
        ),
        rank=sample.best("rank", _named("rank", "global_rank", "process_index", "dp_rank"), _is_count),
        function=function,
        score=reward if function else None,
        sums_a_list=summed is not None,
        repeats_prompt=_repeats_prompt(sample, prompt, completion),
        framework=framework,
        has_metrics=_stand_in_a_log(sample, step) or _lie_between_steps(sample, step, (prompt, completion)),
        is_table_of_functions=is_table_of_functions,
    )


class _Sample:
    """The first rows of a dump, column by column.

    Attributes:
        columns: The values under each name, with None for a row that lacks it.
        own: The names that hold a value of one rollout, and not of a list of them.
    """

    def __init__(self, leaves: Sequence[Leaf], names: NameMap) -> None:
        all_names = dict.fromkeys(name for leaf in leaves for name in leaf if name != SIBLINGS)
        self.columns = {name: [leaf.get(name) for leaf in leaves] for name in all_names}
        self.own = [name for name in all_names if not name.startswith(OUTER)]
        self.names = names
        self._size = len(leaves)
        self._mapped: defaultdict[str, list[str]] = defaultdict(list)
        for name in all_names:
            self._mapped[names.field_of(name_in_file(name)) or ""].append(name)

    def mapped(self, field: str) -> str | None:
        """The column that the user has named for a field. A rollout's own wins over its group's."""
        return min(self._mapped[field], key=lambda name: name.startswith(OUTER), default=None)

    def values(self, name: str) -> list[Any]:
        return [value for value in self.columns[name] if value is not None]

    def named(self, is_wanted: Callable[[str], object], fits: Callable[[Any], bool]) -> list[str]:
        """The columns that the user has not named, and that have such a name and mostly such values."""
        found = []
        for name in self._mapped[""]:
            values = self.values(name)
            if is_wanted(name) and 2 * sum(map(fits, values)) > len(values):
                found.append(name)
        return found

    def best(self, field: str, rank: Rank, fits: Callable[[Any], bool], *, outermost: bool = False) -> str | None:
        """The user's column for a field, or else the one whose name is surest."""
        if self.mapped(field) or self.names.is_off(field):
            return self.mapped(field)
        candidates = self.named(lambda name: rank(name_in_file(name)) is not None, fits)
        return min(
            candidates, key=lambda name: (rank(name_in_file(name)), name.startswith(OUTER) != outermost), default=None
        )

    def surest(self, field: str, candidates: Collection[str], rank: Rank) -> str:
        """The one whose name is surest. It raises if another is as sure, and has other values."""
        best = min(candidates, key=lambda name: rank(name) or ())
        rivals = [name for name in candidates if rank(name) == rank(best) and self.columns[name] != self.columns[best]]
        if rivals:
            flags = flags_for(field, [best, *rivals])
            raise LogError(f"any of {_listed([best, *rivals])} may be the {field}. Say which with {flags}.")
        return best

    def peers(self, keys: Sequence[str]) -> list[list[int]]:
        """The positions of the rows that agree in these columns, where there are several."""
        alike = defaultdict(list)
        for position in range(self._size):
            alike[tuple(as_text(self.columns[name][position]) for name in keys)].append(position)
        return [positions for positions in alike.values() if len(positions) > 1]

    def comes_in_runs(self, name: str) -> bool:
        """Whether neighbours share its value, as those of a group do, and not all the rows."""
        changes = sum(earlier != later for earlier, later in pairwise(self.columns[name]))
        return 0 < 2 * changes < self._size

    def never_falls(self, name: str) -> bool:
        """Whether it goes as a step does, which neighbours share."""
        counts = [whole_number(value) or 0 for value in self.values(name)]
        may_be_a_setting = counts[0] == counts[-1] > 1
        return counts == sorted(counts) and 2 * len(set(counts)) <= len(counts) and not may_be_a_setting

    def mostly_rises(self, name: str) -> bool:
        counts = [whole_number(value) or 0 for value in self.values(name)]
        return 4 * sum(later > earlier for earlier, later in pairwise(counts)) > 3 * len(counts)

    def varies(self, name: str, peers: Sequence[Sequence[int]]) -> bool:
        column = self.columns[name]
        return any(column[position] != column[positions[0]] for positions in peers for position in positions)


def _step(sample: _Sample, prompt: str | None, *, one_step: bool) -> str | None:
    def rank(name: str) -> vocabulary.Rank:
        if name in sample.own and _counts_within_groups(sample, name, prompt):
            return None
        return vocabulary.step_rank(name)

    step = sample.best("step", rank, _is_count, outermost=True)
    if sample.mapped("step") or sample.names.is_off("step") or (step and vocabulary.has_any(step, ("step",))):
        return step
    if one_step:  # the file's name is surer than a count of something else
        return None
    possible = sample.named(lambda name: vocabulary.possible_step_rank(name_in_file(name)), _is_count)
    labels = sample.named(lambda name: not vocabulary.has_any(name, ("model", "resume", "init")), is_step_label)
    return step or next(filter(sample.never_falls, possible), None) or next(iter(labels), None)


def _counts_within_groups(sample: _Sample, name: str, prompt: str | None) -> bool:
    """Whether a column is named like a step, but counts rollouts, or an episode's turns.

    A dump that is sorted by its prompts looks like that too, but has all its steps under each prompt, in order.
    """
    if prompt is None or vocabulary.step_rank(name) is None or not sample.comes_in_runs(prompt):
        return False
    counts = [whole_number(value) or 0 for value in sample.columns[name]]
    if all(later == earlier + 1 for earlier, later in pairwise(counts)):
        return True
    prompts = sample.columns[prompt]
    falls = sum(counts[n + 1] < counts[n] and prompts[n + 1] == prompts[n] for n in range(len(counts) - 1))
    others = sample.named(lambda other: other != name and vocabulary.step_rank(name_in_file(other)), _is_count)
    return falls > 1 and any(map(sample.never_falls, others))


def _stand_in_a_log(sample: _Sample, step: str | None) -> bool:
    """Whether each step has a trainer's metrics beside its list of rollouts. The settings at a file's top are none."""
    metrics = sample.named(lambda name: name not in sample.own and vocabulary.has_any(name, _TRAINER_WORDS), is_number)
    is_of_a_step = step is not None and step not in sample.own
    if is_of_a_step:  # the rollouts beside a step's mean reward may be only a few examples
        metrics += sample.named(lambda name: name not in sample.own and _is_mean_reward(name), is_number)
    return any(is_of_a_step or sample.comes_in_runs(name) for name in metrics if not vocabulary.is_setting(name))


def _is_mean_reward(name: str) -> bool:
    return vocabulary.has_any(name, ("reward",)) and vocabulary.has_any(name, ("mean", "avg"))


def _lie_between_steps(sample: _Sample, step: str | None, texts: Sequence[str | None]) -> bool:
    """Whether the file also has a log's rows: for several steps, a reward with no prompt and no completion."""
    if step is None or not any(texts):
        return False
    has_text = [any(row) for row in zip(*(sample.columns[name] for name in texts if name), strict=True)]
    for name in sample.named(lambda name: name in sample.own and vocabulary.has_any(name, ("reward",)), is_number):
        rows = zip(sample.columns[step], sample.columns[name], has_text, strict=True)
        if len({count for count, value, text in rows if is_number(count) and is_number(value) and not text}) > 2:
            return True
    return False


def _prompt(sample: _Sample) -> str | None:
    """By its name, or else a chat that waits for its answer, or else the one text that neighbours share."""
    prompt = sample.best("prompt", vocabulary.prompt_rank, _is_text)
    if prompt or sample.names.is_off("prompt"):
        return prompt
    chats = sample.named(bool, lambda value: is_chat(value) and value[-1]["role"] in ("user", "system"))
    others = sample.named(lambda name: name not in chats and vocabulary.completion_rank(name), _is_text)
    if chats and others:
        return chats[0]
    shared = []
    texts = sample.named(lambda name: not (vocabulary.completion_rank(name) or vocabulary.is_answer(name)), _is_text)
    for name in texts:
        is_a_sentence = all(" " in as_text(value) or not as_text(value).isascii() for value in sample.values(name))
        is_other = vocabulary.group_rank(name) or vocabulary.has_any(name, ("time", "timestamp", "date", "error"))
        is_a_sentence &= all(type(value) is str or is_chat(value) for value in sample.values(name))
        if is_a_sentence and not is_other and sample.comes_in_runs(name) and not _is_dated(sample.values(name)):
            shared.append(name)
    return shared[0] if len(shared) == 1 else None


def _group(sample: _Sample, step: str | None) -> str | None:
    group = sample.best("group", vocabulary.group_rank, _is_id)
    if group or sample.names.is_off("group"):
        return group
    possible = sample.named(lambda name: name != step and vocabulary.possible_group_rank(name_in_file(name)), _is_id)
    possible.sort(key=lambda name: vocabulary.possible_group_rank(name_in_file(name)) or ())
    return next(filter(sample.comes_in_runs, possible), None)


def _function(sample: _Sample, completion: str | None) -> str | None:
    """The column that names a row's reward function, if each completion has a row from each of several."""
    name = sample.best("function", vocabulary.function_rank, lambda value: type(value) is str)
    if name is None or completion is None:
        return None
    texts_by_function = defaultdict(set)
    for function, text in zip(sample.columns[name], sample.columns[completion], strict=True):
        texts_by_function[str(function)].add(as_text(text))
    first, *others = texts_by_function.values()
    return name if others and all(texts <= first for texts in others) else None


def _list_of_scores(sample: _Sample) -> str | None:
    lists = sample.named(lambda name: name in sample.own and vocabulary.is_score(name), is_number_list)
    return lists[0] if len(lists) == 1 else None


def _framework(sample: _Sample, *, is_trls_file: bool) -> str:
    """A home-made dump may have TRL's columns too, but then it has a total beside them."""
    if is_trls_file and sample.own[:3] == ["step", "prompt", "completion"] and sample.own[-1] == "advantage":
        return "trl"  # whose functions may be called `reward` or `score`
    for framework, columns in _SIGNATURES.items():
        if columns <= sample.columns.keys() and (framework == "verl" or not _has_total(sample)):
            return framework
    return ""


def _is_table_of_functions(sample: _Sample) -> bool:
    """Older versions wrote no advantages, so only the absence of anything else shows it."""
    fixed = {"step", "prompt", "completion"}
    scores = sample.named(lambda name: name not in fixed, lambda value: type(value) is float)
    return bool(scores) and set(sample.own) == {*fixed, *scores} and not _has_total(sample)


def _has_total(sample: _Sample) -> bool:
    return bool(sample.mapped("reward") or _totals(sample))


def _totals(sample: _Sample) -> list[str]:
    """The columns that may hold a rollout's whole reward. A bare `total` of whole numbers counts tests or tokens."""
    totals = []
    for name in sample.named(lambda name: name in sample.own and vocabulary.total_rank(name), is_number):
        if vocabulary.is_score(name) or any(type(value) is float for value in sample.values(name)):
            totals.append(name)
    return totals


def _completion(sample: _Sample, peers: Sequence[Sequence[int]], taken: Collection[str | None]) -> str | None:
    """A dataset has an `output` or an `answer` too, so a text that differs among a prompt's rollouts comes first."""
    if sample.mapped("completion") or sample.names.is_off("completion"):
        return sample.mapped("completion")
    texts = sample.named(lambda name: name in sample.own and name not in taken, _is_text)
    texts = [name for name in texts if not _only_counts(name, sample.values(name))]
    varying = [name for name in texts if sample.varies(name, peers)]
    named = [name for name in texts if vocabulary.completion_rank(name) is not None]
    # All the rollouts of a prompt may well be alike, and a dataset has no column that is called a completion.
    likely = [name for name in named if name in varying or vocabulary.has_any(name, ("completion",))]
    if likely:
        return sample.surest("completion", likely, vocabulary.completion_rank)
    unnamed = [name for name in varying if _is_prose(sample.values(name)) or vocabulary.stems_of(name) == ("answer",)]
    if unnamed and any(taken) and (len(unnamed) == 1 or not named):
        return sample.surest("completion", unnamed, lambda name: ())
    return sample.surest("completion", named, vocabulary.completion_rank) if named else None


def _repeats_prompt(sample: _Sample, prompt: str | None, completion: str | None) -> bool:
    """As where a whole sequence was decoded. A policy does not echo every prompt to the letter."""
    if prompt is None or completion is None:
        return False
    pairs = zip(sample.columns[prompt], sample.columns[completion], strict=True)
    return all(type(start) is type(text) is str and start and text.startswith(start) for start, text in pairs)


def _reward(sample: _Sample, framework: str) -> tuple[str | None, bool]:
    """The total's column, and whether there is that or any function's score."""
    if sample.mapped("reward"):
        return sample.mapped("reward"), True
    if framework:
        return ("score" if framework == "verl" else None), True
    scores = sample.named(lambda name: name in sample.own and vocabulary.is_score(name), is_number)
    totals = _totals(sample)
    if "filtered_rewards" in sample.own:  # NeMo-RL's `rewards` are then of other rollouts
        return "filtered_rewards", True
    if totals and not sample.names.is_off("reward"):
        return sample.surest("reward", totals, vocabulary.total_rank), True
    paid = [name for name in scores if not vocabulary.is_independent(name)]
    if len(paid) == 1 and vocabulary.is_reward_model(paid[0]) and not sample.mapped("rewards"):
        return paid[0], True
    return None, bool(paid or sample.mapped("rewards"))


def _verdict(sample: _Sample) -> str | None:
    """Where groups have no other score than whether each rollout is right, that is what they were paid."""
    verdicts = sample.named(lambda name: name in sample.own and vocabulary.is_verdict(name), is_number)
    return verdicts[0] if len(verdicts) == 1 else None


def _length(sample: _Sample, completion: str | None, kinds: Collection[type]) -> str | None:
    name = sample.best("length", vocabulary.length_rank, lambda value: type(value) in kinds and _is_count(value))
    if name is None or completion is None or sample.mapped("length"):
        return name
    pairs = zip(sample.columns[name], sample.columns[completion], strict=True)
    counts_characters = all(length == len(text) for length, text in pairs if type(text) is str)
    return None if counts_characters and not vocabulary.has_any(name, ("token",)) else name


def _named(*names: str) -> Rank:
    return lambda name: (names.index(name.lower()),) if name.lower() in names else None


def _outer_count(name: str) -> vocabulary.Rank:
    return (0,) if vocabulary.has_any(name, ("epoch", "iteration", "iter")) else None


def _is_text(value: object) -> bool:
    return (
        type(value) is str
        or is_chat(value)
        or (type(value) is list and all(type(item) in (dict, str) for item in value))
    )


def _only_counts(name: str, values: Sequence[object]) -> bool:
    """In CSV a number is a text too, and one under `episode` or `rollout` is no transcript."""
    is_named_so = vocabulary.has_any(name, ("episode", "rollout", "trajectory", "turn", "generation", "sample"))
    return is_named_so and all(map(_is_count, values))


def _is_prose(values: Sequence[object]) -> bool:
    """And not an id, a path or a list of objects."""
    if not all(type(value) is str or is_chat(value) for value in values):
        return False
    text = "".join(map(as_text, values))
    return len(text) >= _PROSE_CHARACTERS * len(values) and text.count(" ") > len(values)


def _is_dated(values: Sequence[object]) -> bool:
    return all(_DATE.match(as_text(value)) for value in values)


def _is_id(value: object) -> bool:
    return type(value) in (str, int, float)


def _is_count(value: object) -> bool:
    return whole_number(value) is not None


def _is_label(value: object) -> bool:
    return type(value) in (str, bool)


def _listed(names: Sequence[str]) -> str:
    return first_few(list(map(name_in_file, names)), _NAMES_SHOWN)
