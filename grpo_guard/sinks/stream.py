"""Posts each event to a URL."""

import json
from urllib.parse import quote

from grpo_guard._core.addresses import is_web_address
from grpo_guard._core.validation import require_number
from grpo_guard.records import Event
from grpo_guard.sinks.sink import SinkError
from grpo_guard.store.files import strict


class StreamSink:
    """Posts one event a request, as strict JSON. An answer of 300 or above counts as a failure.

    Args:
        url: Where to. `{run_id}` in it is filled in.
        timeout_s: How long to wait for an answer.
        run_id: Replaces the events' own.
    """

    name = "the stream"

    def __init__(self, url: str, timeout_s: float = 2.0, run_id: str | None = None) -> None:
        import requests

        require_number("timeout_s", timeout_s, above=0)
        if not is_web_address(url):
            raise ValueError("The stream's URL must start with http:// or https://, and name a host and a valid port.")
        self._url = url
        self._timeout = timeout_s
        self._run_id = run_id
        self._session = requests.Session()

    def send(self, event: Event) -> None:
        event = event | {"run_id": self._run_id or event["run_id"]}
        url = self._url.replace("{run_id}", quote(event["run_id"], safe=""))
        body = json.dumps(strict(event))
        headers = {"Content-Type": "application/json"}
        # A redirect would turn the POST into a GET, and lose the event. The answer's body is never read.
        with self._session.post(
            url, body, headers=headers, timeout=self._timeout, allow_redirects=False, stream=True
        ) as answer:
            if answer.status_code >= 300:
                raise SinkError(f"it answered {answer.status_code}")
