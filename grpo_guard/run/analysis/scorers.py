"""The user's audit scorers as the analysis process sees them. They run in the training process, each on a thread."""

import pickle
from collections.abc import Mapping
from concurrent.futures import Future

from grpo_guard._core.json_values import to_plain
from grpo_guard.run.analysis.messages import Outbox, ScoreRequest, Scores


class RemoteScorers:
    """Asks for scores, and hands out the answers. A scorer is asked again only once it has answered."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._awaited: dict[str, Future[list[float | None]]] = {}

    def score(self, name: str, keywords: Mapping[str, object]) -> Future[list[float | None]]:
        future = self._awaited[name] = Future()
        self._outbox.send(ScoreRequest(name, pickle.dumps(to_plain(keywords))))
        return future

    def take(self, answer: Scores) -> None:
        self._awaited.pop(answer.scorer).set_result(answer.scores)
