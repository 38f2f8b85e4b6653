"""Generation through an OpenAI-compatible server. No error names the API key."""

import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, TypeVar
from urllib.parse import urlsplit

import requests
from pydantic import SecretStr
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from grpo_guard._core.addresses import is_web_address
from grpo_guard._core.masking import mask_secret, mask_users_text
from grpo_guard.generation.request import Completion, Prompt, Sampling
from grpo_guard.generation.source import SourceKind

Asked = TypeVar("Asked")
Answer = TypeVar("Answer")

# Requests at once. vLLM batches whatever arrives together, and TRL's connection pool holds as many.
CONCURRENCY = 64
CONNECT_SECONDS = 10.0
# Pauses before further tries. They are short, since training waits for an eval.
RETRY_SECONDS = (1.0, 4.0)
# A server's own Retry-After holds up to this. Rate limits are commonly by the minute.
MAX_RETRY_SECONDS = 60.0
_BUSY = (408, 429, 500, 502, 503, 504)
_BAD_REQUEST = (400, 413, 422)
_MAX_QUOTED = 300
_UNREACHABLE = "could not be reached"
# A key this short, such as the usual "EMPTY", is a placeholder, and may be a word of an honest answer.
_MAX_PLACEHOLDER_KEY = len("EMPTY")


class ServerError(RuntimeError):
    """A server gave no completion. The message says why."""


class RefusedRequestError(ServerError):
    """A server would not take this request, as for its length. It may still take others."""


@dataclass(frozen=True)
class Server:
    """An OpenAI-compatible server as a Source."""

    kind: ClassVar[SourceKind] = "server"
    takes_chat: ClassVar[bool] = True

    url: str  # to which "/completions" is added
    model: str
    key: SecretStr | None
    timeout: float  # seconds to wait for one completion
    concurrency: int  # requests at once
    chat_template_kwargs: Mapping[str, object] = field(default_factory=dict)

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling, seeds: Sequence[int]) -> list[Completion]:
        def ask(prompt: Prompt, seed: int) -> Completion:
            return self._complete(prompt, sampling, seed)

        return ask_concurrently(ask, prompts, seeds, self.concurrency)

    def _complete(self, prompt: Prompt, sampling: Sampling, seed: int) -> Completion:
        # Filters beyond top_p go only if they are on, since a strict server refuses fields that OpenAI lacks.
        body = {"model": self.model, "top_p": 1.0, **sampling.filters, "seed": seed}
        body |= {"max_tokens": sampling.max_tokens, "temperature": sampling.temperature}
        if isinstance(prompt, str):
            body["prompt"] = prompt
            response = self._post("completions", body)
        else:
            if self.chat_template_kwargs:
                body["chat_template_kwargs"] = dict(self.chat_template_kwargs)
            body["messages"] = [dict(message) for message in prompt]
            response = self._post_chat(body)
        completion = _parse(response, chat=not isinstance(prompt, str))
        if completion is None:
            raise self._error("sent no completion", response.text)
        if self.key and len(self.key) > _MAX_PLACEHOLDER_KEY:
            # Only the key goes here. The text is still to be scored, and is masked in full if it is stored.
            return replace(completion, text=mask_secret(completion.text, self.key.get_secret_value()))
        return completion

    def _post_chat(self, body: dict[str, object]) -> requests.Response:
        """Post a chat. Most servers know only `max_tokens`, but OpenAI's reasoning models refuse that name."""
        try:
            return self._post("chat/completions", body)
        except RefusedRequestError as refusal:
            if "'max_tokens' is not supported" not in str(refusal):
                raise
        body["max_completion_tokens"] = body.pop("max_tokens")
        return self._post("chat/completions", body)

    def _post(self, path: str, body: Mapping[str, object]) -> requests.Response:
        url = f"{self.url}/{path}"
        response = self._send(url, body)
        for pause in RETRY_SECONDS:
            if not _is_worth_retrying(response):
                break
            time.sleep(max(pause, _pause_asked_for(response)))
            response = self._send(url, body)
        if isinstance(response, str):
            raise self._error(response)
        status = response.status_code
        if status == 200:
            return response
        if status not in (401, 403):
            kind = RefusedRequestError if status in _BAD_REQUEST else ServerError
            raise self._error(f"answered {status} at /{path}", response.text, kind)
        # Such a body is not quoted, as it often holds a part of the key.
        if self.key:
            raise self._error(f"answered {status}: it refused the api_key")
        raise self._error(f"answered {status}: it needs an api_key")

    def _send(self, url: str, body: Mapping[str, object]) -> requests.Response | str:
        """The response, or a failure in words. An exception of requests holds the headers, and must not be chained."""
        try:
            timeout = (CONNECT_SECONDS, self.timeout)
            return requests.post(url, json=body, auth=self._sign, timeout=timeout, allow_redirects=False)
        except requests.ReadTimeout:
            return f"did not answer in {self.timeout:g} s. Raise timeout, or lower concurrency"
        except requests.exceptions.SSLError:
            return "failed the TLS handshake. Check its certificate, and that it speaks https"
        except requests.RequestException:
            return _UNREACHABLE

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """Add the key to a request. It is passed as `auth`, or requests would put an entry of ~/.netrc in its place."""
        if self.key:
            request.headers["Authorization"] = f"Bearer {self.key.get_secret_value()}"
        return request

    def _error(self, what: str, said: str = "", kind: type[ServerError] = ServerError) -> ServerError:
        message = f"The server at {urlsplit(self.url).netloc} {what}"
        if not said:
            return kind(f"{message}.")
        if self.key:
            said = mask_secret(said, self.key.get_secret_value())
        return kind(f"{message}: {mask_users_text(said)[:_MAX_QUOTED]}")


def base_url(url: str) -> str:
    """A server's address, checked and with its path.

    Errors do not quote the address, which may be where the user has put a secret.
    """
    if not is_web_address(url.strip()):
        raise ValueError("A server's address looks like http://localhost:8000/v1.")
    parts = urlsplit(url.strip())
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("A server's address may hold no user, password or query. Pass the key as api_key.")
    path = parts.path.rstrip("/") or "/v1"
    return f"{parts.scheme}://{parts.netloc}{path}"


def secret(api_key: object) -> SecretStr | None:
    """An API key, checked and in a form that no `repr` shows."""
    if api_key is None:
        return None
    if not isinstance(api_key, str) or not re.fullmatch("[!-~]+", api_key.strip()):
        raise ValueError("api_key must be text, of ASCII characters with no space among them.")
    return SecretStr(api_key.strip())


def ask_concurrently(
    ask: Callable[[Asked, int], Answer], prompts: Iterable[Asked], seeds: Iterable[int], concurrency: int
) -> list[Answer]:
    """The answers, in the prompts' order. After a failure, requests that have not begun are dropped.

    Python joins a thread pool when it exits, so with one a server that hangs would hold up a Ctrl-C or a job's end.
    """
    waiting = deque(enumerate(zip(prompts, seeds, strict=False)))
    answers: dict[int, Answer] = {}
    errors: dict[int, BaseException] = {}

    def work() -> None:
        while not errors:
            try:
                index, (prompt, seed) = waiting.popleft()
            except IndexError:
                return
            try:
                answers[index] = ask(prompt, seed)
            except BaseException as error:  # noqa: BLE001
                errors[index] = error

    count = min(concurrency, len(waiting))
    threads = [threading.Thread(target=work, name="grpo-guard-generation", daemon=True) for _ in range(count)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        waiting.clear()
    if errors:
        raise errors[min(errors)]
    return [answers[index] for index in sorted(answers)]


def _is_worth_retrying(response: requests.Response | str) -> bool:
    if isinstance(response, str):
        return response == _UNREACHABLE
    return response.status_code in _BUSY


def _pause_asked_for(response: requests.Response | str) -> float:
    """The seconds of a response's Retry-After, or 0."""
    if isinstance(response, str):
        return 0.0
    try:
        seconds = Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except (InvalidHeader, ValueError, OverflowError):
        return 0.0
    return min(seconds, MAX_RETRY_SECONDS)


def _parse(response: requests.Response, *, chat: bool) -> Completion | None:
    try:
        choice = response.json()["choices"][0]
        # A model that only thinks, or only calls a tool, has no content.
        text = (choice["message"].get("content") or "") if chat else choice["text"]
        cut_off = choice.get("finish_reason") == "length"
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    if not isinstance(text, str):
        return None
    return Completion(text, cut_off)
