"""Keeps the rollouts that are most worth reading, over the rounds since the last audit, and hands out a few."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from grpo_guard._core.json_values import as_text
from grpo_guard._core.plugins import extensions
from grpo_guard.audit import signals
from grpo_guard.audit.candidates import Candidate, EpisodeRater
from grpo_guard.audit.scorers import UserScorer
from grpo_guard.audit.signals import Flag, RoundScan, Signal
from grpo_guard.behaviors.analysis import Study
from grpo_guard.behaviors.phrases import Text, similarity
from grpo_guard.records import Sample

# Two texts that share this much of their phrases teach a reader the same thing.
NEAR_DUPLICATE = 0.7
REMEMBERED_SAMPLES = 64
# Wording is rare or usual among so many rollouts at least, of the newest rounds.
COMPARED_TEXTS = 256
# Each signal keeps this many times what it is likely to be asked for, as some will prove to be duplicates.
SPARE = 2


@dataclass(frozen=True)
class Lane:
    """A signal, and its claim on the budget."""

    signal: Signal | UserScorer
    turns: float = 1.0  # for each turn of an ordinary lane
    about_text: bool = False  # if so, the same text is a duplicate even under another prompt


class AuditExtension(EpisodeRater, Protocol):
    """The extension point "audit"."""

    @property
    def lanes(self) -> Sequence[Lane]:
        """Its own reasons to read a rollout."""


# An audit shows its samples in the order of the lanes: this one, the user's, the plug-ins', and then the others.
FIRST_LANE = Lane(signals.unusable_reward)
OTHER_LANES = (
    Lane(signals.fails_a_check, turns=2),
    Lane(signals.paid_behavior, turns=2, about_text=True),
    Lane(signals.disputed_reward),
    Lane(signals.rare_wording, about_text=True),
    Lane(signals.repetitive_text, about_text=True),
    Lane(signals.canned_answer, about_text=True),
    Lane(signals.odd_length, about_text=True),
    Lane(signals.low_reward),
    Lane(signals.reinforced),
)


@dataclass(frozen=True)
class FlaggedRollout:
    """A rollout on a lane's shortlist."""

    candidate: Candidate
    text: Text
    flag: Flag

    @property
    def exclusive_keys(self) -> list[object]:
        """What no other sample of its audit may share: its group, and the behavior that it is an example of."""
        if self.flag.behavior is None:
            return [self.candidate.group_key]
        return [self.candidate.group_key, self.flag.behavior]

    @property
    def prompt_hash(self) -> int:
        """Of the scenario too, since episodes can share a prompt and differ in that."""
        group = self.candidate.group
        return hash(as_text([group.prompt, group.columns.get("task_id"), group.columns.get("variant_seed")]))

    def sample(self) -> Sample:
        """The rollout as an audit holds it."""
        return self.candidate.sample(self.flag.reason)


class Ranking:
    """The lanes take turns, and the turns carry on from one audit to the next, so a small budget starves none.

    Args:
        audit_size: How many samples an audit usually takes.
        user_lanes: Those of the user's own scorers.
    """

    def __init__(self, audit_size: int, user_lanes: Sequence[Lane] = ()) -> None:
        self._audit_size = audit_size
        self._lanes = [FIRST_LANE, *user_lanes]
        plugins: Sequence[AuditExtension] = extensions("audit")
        for plugin in plugins:
            self._lanes += plugin.lanes
        self._lanes += OTHER_LANES
        self._earlier: list[Text] = []
        self._behaviors_shown: deque[str] = deque(maxlen=REMEMBERED_SAMPLES)
        self._shortlists: dict[Lane, list[FlaggedRollout]] = {lane: [] for lane in self._lanes}
        self._turns_taken = dict.fromkeys(self._lanes, 0.0)
        self._shown: deque[tuple[int, frozenset[int]]] = deque(maxlen=REMEMBERED_SAMPLES)  # prompt and text sketch

    def offer(self, pool: Sequence[Candidate], expected: int = 0, study: Study | None = None) -> Candidate | None:
        """Take in a round, of which up to `expected` may be asked for. Returns its most telling rollout."""
        if not pool:
            return None
        scan = RoundScan(pool, self._earlier[: max(COMPARED_TEXTS - len(pool), 0)], study)
        self._earlier = [*scan.texts, *self._earlier][:COMPARED_TEXTS] if len(pool) < COMPARED_TEXTS else []
        room = SPARE * max(self._audit_size, expected)
        most_telling = None
        for lane in self._lanes:
            scored = lane.signal.flags(scan) if isinstance(lane.signal, UserScorer) else [(scan, lane.signal(scan))]
            for own_scan, flags in scored:
                strongest = self._shortlist(lane, own_scan, flags, room)
                if most_telling is None and own_scan is scan:
                    most_telling = strongest
        return most_telling

    def await_scorers(self) -> bool:
        """At the end of a run, take in what the user's scorers still owe. Returns whether they flagged anything."""
        has_flagged = False
        for lane in self._lanes:
            if isinstance(lane.signal, UserScorer):
                for scan, flags in lane.signal.last_flags():
                    has_flagged |= self._shortlist(lane, scan, flags, SPARE * self._audit_size) is not None
        return has_flagged

    def shortlisted(self) -> Iterator[Candidate]:
        for shortlist in self._shortlists.values():
            for flagged in shortlist:
                yield flagged.candidate

    def take(self, count: int, beside: Sequence[Sample] = ()) -> list[Sample]:
        """At most one from a group, and none from the groups of the samples `beside` them. Clears the shortlists."""
        used: set[object] = {(sample.round_index, sample.group_position) for sample in beside}
        queues = {}
        for lane in self._lanes:
            if self._shortlists[lane]:
                queues[lane] = iter(self._shortlists[lane])
                self._shortlists[lane] = []
        self._forgive_idle_turns(queues)

        chosen: list[tuple[int, FlaggedRollout]] = []  # each after the position of its lane
        while queues and len(chosen) < count:
            lane = min(queues, key=self._turns_taken.__getitem__)
            flagged = self._next_fresh(lane, queues[lane], used)
            if flagged is None:
                del queues[lane]
                continue
            self._turns_taken[lane] += 1 / lane.turns
            used.update(flagged.exclusive_keys)
            self._shown.append((flagged.prompt_hash, flagged.text.sketch))
            if flagged.flag.behavior is not None:
                self._behaviors_shown.append(flagged.flag.behavior)
            chosen.append((self._lanes.index(lane), flagged))
        chosen.sort(key=lambda entry: entry[0])
        return [flagged.sample() for _, flagged in chosen]

    def _shortlist(self, lane: Lane, scan: RoundScan, flags: Iterable[Flag], room: int) -> Candidate | None:
        """Add a round's flags to a lane. Returns the rollout with the strongest."""
        # A behavior that readers have seen steps back, so that an honest habit cannot hide a hack.
        shown = Counter(self._behaviors_shown)
        ranked = []
        for flag in flags:
            if flag.behavior:
                flag = replace(flag, strength=flag.strength / (1 + shown[flag.behavior]))
            ranked.append(flag)
        ranked.sort(key=lambda flag: -flag.strength)
        # Among equals the newest comes first.
        shortlist = _distinct(lane, ranked, scan, room) + self._shortlists[lane]
        shortlist.sort(key=lambda flagged: -flagged.flag.strength)
        self._shortlists[lane] = shortlist[:room]
        return scan.pool[ranked[0].index] if ranked else None

    def _forgive_idle_turns(self, active: Iterable[Lane]) -> None:
        """A lane that had nothing to show goes first when it has, but cannot save up turns."""
        floor = max(self._turns_taken.values()) - 1
        for lane in active:
            self._turns_taken[lane] = max(self._turns_taken[lane], floor)

    def _next_fresh(self, lane: Lane, queue: Iterator[FlaggedRollout], used: set[object]) -> FlaggedRollout | None:
        for flagged in queue:
            if used.isdisjoint(flagged.exclusive_keys) and not self._repeats_a_sample(lane, flagged):
                return flagged
        return None

    def _repeats_a_sample(self, lane: Lane, flagged: FlaggedRollout) -> bool:
        prompt = flagged.prompt_hash
        sketch = flagged.text.sketch
        for shown_prompt, shown_sketch in self._shown:
            comparable = lane.about_text or shown_prompt == prompt
            if comparable and similarity(sketch, shown_sketch) >= NEAR_DUPLICATE:
                return True
        return False


def _distinct(lane: Lane, flags: Sequence[Flag], scan: RoundScan, limit: int) -> list[FlaggedRollout]:
    """The first `limit` that differ. It is a cheap first sieve, so that copies of one text cannot fill a lane."""
    distinct: list[FlaggedRollout] = []
    used: set[object] = set()
    for flag in flags:
        if len(distinct) == limit:
            break
        flagged = FlaggedRollout(scan.pool[flag.index], scan.texts[flag.index], flag)
        prompt = None if lane.about_text else flagged.prompt_hash
        keys = [*flagged.exclusive_keys, (flagged.text.text, prompt)]
        if used.isdisjoint(keys):
            used.update(keys)
            distinct.append(flagged)
    return distinct
