"""Has a live run's rollouts judged in the analysis process, while the trainer takes its step on them.

A step's findings do not depend on that process. If its answer is late, or it has died, the same detectors run here
on the same state. So a run is stopped at the same step however busy the machine is, and a replay agrees with it.
"""

import pickle
import time
from collections.abc import Callable

from grpo_guard._core.faults import FaultLog
from grpo_guard.detect.detector import RolloutDetector
from grpo_guard.detect.rollout_judge import Detectors, RolloutJudge, RolloutReading
from grpo_guard.records import Round, Setup
from grpo_guard.run.analysis.link import AnalysisLink
from grpo_guard.run.analysis.messages import ReadRequest
from grpo_guard.run.parcel import Parcel

# How long the first round waits for the process to start.
START_SECONDS = 5.0
# How long the end of a step waits for the answer. Unless a step takes no time, it is already there.
ANSWER_SECONDS = 0.25
ANSWER_BYTES_A_SECOND = 100e6
# After an answer that was late, none is asked for in this time.
REST_SECONDS = 10.0


class RemoteRolloutJudge(RolloutJudge):
    """Takes each round as a parcel, through `add`, and passes it on to be stored too.

    Args:
        link: None for a run that has no folder, and so no analysis process.
    """

    def __init__(self, detectors: Detectors, setup: Setup, faults: FaultLog, link: AnalysisLink | None) -> None:
        super().__init__(detectors, setup, faults)
        self._link = link
        self._pickled: bytes | None = None  # the detectors as the last answer left them, if that is newer
        self._unread: list[Parcel] = []
        self._was_asked = False  # for all of those
        self._patience_at_start = START_SECONDS
        self._rests_until = 0.0

    def add(self, parcel: Parcel) -> None:
        """Take a round of either split."""
        request = self._request(parcel) if parcel.split == "train" else None
        if self._link is not None:
            self._link.add_round(parcel, request)
        if parcel.split == "train":
            self._unread.append(parcel)
            self._was_asked = request is not None

    def on_round(self, round_: Round) -> None:
        """Does nothing, since this round is not masked. Its parcel has come through `add`."""

    def reading(self, step: int) -> RolloutReading:
        self._catch_up()
        if self._reading is None:
            self._load()
        return super().reading(step)

    def end_step(self) -> None:
        self._catch_up()
        super().end_step()

    def detectors(self) -> Detectors:
        self._catch_up()
        self._load()
        return super().detectors()

    def change_detectors(self, change: Callable[[RolloutDetector], RolloutDetector]) -> None:
        self._catch_up()
        self._load()
        super().change_detectors(change)

    def _request(self, parcel: Parcel) -> ReadRequest | None:
        patience, self._patience_at_start = self._patience_at_start, 0.0
        if self._link is None or time.monotonic() < self._rests_until or not self._link.is_ready(patience):
            return None
        if self._unread:
            return ReadRequest(parcel.index, None) if self._was_asked else None
        return ReadRequest(parcel.index, self._pickled or pickle.dumps(self._detectors))

    def _catch_up(self) -> None:
        unread, self._unread = self._unread, []
        if not unread:
            return
        if self._link is not None and self._was_asked:
            patience = ANSWER_SECONDS + sum(parcel.size for parcel in unread) / ANSWER_BYTES_A_SECOND
            answer = self._link.reading(unread[-1].index, patience)
            if answer is not None:
                self._pickled = answer.detectors
                self._reading = answer.reading
                return
            self._rests_until = time.monotonic() + REST_SECONDS
        self._load()
        for parcel in unread:
            super().on_round(parcel.masked())

    def _load(self) -> None:
        """Open the detectors' state, which is otherwise only passed back."""
        if self._pickled is not None:
            self._detectors = pickle.loads(self._pickled)
            self._pickled = None
