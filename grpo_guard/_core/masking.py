"""The one secret masker. It knows a credential by its shape, by its field's name, or from the environment.

A policy with a shell can print the trainer's environment, so no text is stored or sent on before it has been here.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, lru_cache
from typing import Any

MASK = "<REDACTED>"
# A shorter value, such as "true", would mask ordinary words.
MIN_SECRET_CHARACTERS = 8
# Up to this length a run of small letters or of digits may be a word, such as the password "postgres".
MAX_WORD_CHARACTERS = 11
_SHORTEST_SHAPE = len("://a@")

_Span = tuple[int, int]

# Tokens, by how their issuer begins them. They are found in any case, since derived text is often upper-cased.
# What the group `skip` matches is no secret. Taking it whole keeps a search from starting again at each part of it,
# which on a text such as "eyJ-eyJ-eyJ-..." would take quadratic time.
_TOKENS = {
    "hf_": r"[a-z0-9]{30,}",  # Hugging Face
    "api_org_": r"[a-z0-9]{30,}",
    # OpenAI and Anthropic, but not sk-learn-is-a-library
    "sk-": r"(?P<skip>(?-i:[a-z]{1,12}(?:-[a-z]{1,12})+)(?![\w-]))|[\w-]{20,}",
    **dict.fromkeys(("ghp_", "gho_", "ghs_", "ghu_", "ghr_"), r"[a-z0-9]{30,}"),  # GitHub
    "github_pat_": r"[\w-]{20,}",
    "glpat-": r"[\w-]{20,}",  # GitLab
    "wandb_v1_": r"[\w-]{20,}",
    "aiza": r"[\w-]{20,}",  # Google
    "pypi-age": r"[\w-]{20,}",
    **dict.fromkeys(("akia", "asia"), r"(?-i:(?<=[A-Z])[A-Z0-9]{16})\b"),  # AWS
    "xox": r"[a-z]-[\w-]{10,}",  # Slack
    "eyj": r"[\w-]{8,}\.eyj[\w-]{8,}\.[\w-]*|(?P<skip>[\w-]+)",  # a JSON web token
}
# A token begins a word. These end in a letter or a digit, yet are no part of it: the escapes of JSON and of URLs,
# and the end of a terminal's colour code.
_ESCAPES = (r"\\[nrt]", r"\\u[0-9a-f]{4}", r"%[0-9a-f]{2}", r"[\[;0-9][0-9]m", r"\[m")
# Apprise's URLs are secret from the host on.
_ALERT_SCHEMES = ("discord", "slack", "tgram", "msteams", "gchat", "pover", "pagerduty", "ntfys", "jsons")
_QUERY_NAMES = ("token", "api_key", "apikey", "secret", "password", "Signature", "&sig", "_KEY")
_JSON_NAMES = ("api_key", "password", "secret", "access_token")

# Secrets that only what stands before them gives away. That is found as it is spelt here, and upper-cased.
_AFTER = {
    "Bearer ": r"[\w.~+/=-]{16,}",
    "://": r'[^\s/@"]{1,500}(?=@)',
    "hooks.slack.com/services/": r"[\w/-]+",
    "/api/webhooks/": r"[\w/-]+",
    **{f"{scheme}://": r'[^\s"]{12,}' for scheme in _ALERT_SCHEMES},
    **{f"{name}=": r"[\w%.+/-]{16,}" for name in _QUERY_NAMES},
    **{f'{name}": "': r'[^\s"]{12,}' for name in _JSON_NAMES},
}
_PRIVATE_KEY = r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*PRIVATE KEY-----|$)"


def _shapes_by_sign() -> dict[str, str]:
    shapes = {"private key-----": _PRIVATE_KEY}
    for start, rest in _TOKENS.items():
        after_an_escape = "|".join(f"(?<={escape}{start})" for escape in _ESCAPES)
        shapes[start] = f"(?i:{start}(?:(?<![a-z0-9]{start})|{after_an_escape})(?:{rest}))"
    for before, secret in _AFTER.items():
        shapes[before.lower()] = f"(?:(?<={re.escape(before)})|(?<={re.escape(before.upper())})){secret}"
    return shapes


# A pattern runs only on text that, in lower case, holds its sign. Looking for a literal is ten times as fast.
_SHAPES = _shapes_by_sign()
_SHAPE_SIGNS = frozenset(sign.encode() for sign in _SHAPES)
# Each sign is sought by the first of these that it holds, which is its rarest character in prose and in JSON.
_RARE_FIRST = b'jzx=/-_\\kwc"'
# JSON may spell any character so. The guard's own writer never does, so one of these is reason enough to look.
_ODD_SPELLINGS = (b"\\/", b"\0", *(b"\\u00%d" % digit for digit in (0, 2, 3, 4, 5, 6, 7)))

_SECRET_FIELD = re.compile(
    r"(?:(?:^|(?:hub|hf|access|auth|api|bearer|session|refresh)[_-]?)token|(?:api|access|secret|private)[_-]?key"
    r"|password|passwd|secret|authorization|credentials)\Z",
    re.IGNORECASE | re.ASCII,
)
_SECRET_FIELD_ENDS = ("key", "password", "passwd", "secret", "authorization", "credentials")
_TOKEN_FIELD = re.compile(rb'ken"(?<=token")\s*:\s*"')  # with its text, as every rollout has a null `last_token`
_EVERYDAY_FIELDS = ("secret", "token")  # a guessing game's word, or a currency
_SECRET_VARIABLE = re.compile(r"(?:TOKEN|SECRET|PASSWORD|PASSWD|KEY|CREDENTIALS?|WEBHOOK|_PAT|_PASS|_DSN)(?:_|$)")
_LIKE_A_CREDENTIAL = re.compile(rf"(?:(?:Bearer|Basic|Token) )?\S{{{MAX_WORD_CHARACTERS + 1},}}")
_PLACEHOLDER = re.compile("<[A-Z_]+>")  # such as <HUB_TOKEN>, which the trainer puts in place of its own


class Masker:
    """Masks JSON values, in their keys as in their values.

    Args:
        environment: The variables whose values are secrets, if their names say so. By default this process's.
        users_text: Whether it masks prompts, completions or error messages. There a secret that looks like a word
            goes too. In the guard's own records it stays, since `SORT_KEY=learning` must not rename a finding.
        any_field_value: Whether a field called just `secret` or `token` is masked whatever it holds, as in settings and
            packs. Otherwise it must look like a credential, since datasets have such columns.

    Attributes:
        count: How many secrets it has masked.
    """

    def __init__(
        self, environment: Mapping[str, str] | None = None, *, users_text: bool = False, any_field_value: bool = False
    ) -> None:
        self.count = 0
        self._any_field_value = any_field_value
        certain = []
        possible = []
        for name, value in secret_variables(environment).items():
            possible += [value, value.strip()]
            if not _may_be_ordinary(name, value.strip()):
                certain.append(value.strip())
        self._key_secrets = _spellings(certain)
        self._value_secrets = _spellings(possible) if users_text else self._key_secrets
        self._signs = _stored_signs(self._value_secrets)

    def may_apply(self, encoded: bytes) -> bool:
        """False if this JSON surely holds nothing to mask, which is far quicker to learn than to mask it."""
        lowered = encoded.lower()
        return any(_signs_in(lowered, self._signs)) or _TOKEN_FIELD.search(lowered) is not None

    def knows_a_secret_in(self, content: bytes) -> bool:
        """Whether UTF-8 holds a secret of this masker's environment, which no other masker could recognise."""
        return any(secret.encode(errors="surrogatepass") in content for secret in self._value_secrets)

    def mask(self, value: Any) -> Any:
        """A copy of a JSON value, with `MASK` in place of each secret."""
        if isinstance(value, str):
            return self._mask_text(value, self._value_secrets)
        if isinstance(value, list):
            return [self.mask(item) for item in value]
        if isinstance(value, dict):
            return self._mask_object(value)
        return value

    def _mask_object(self, fields: Mapping[str, object]) -> dict[str, object]:
        masked: dict[str, object] = {}
        for name, value in fields.items():
            key = self._mask_text(name, self._key_secrets)
            if key in masked:  # two secrets are still two entries
                key = f"{key}#{len(masked) + 1}"
            if isinstance(value, str) and self._is_secret_field(name, value):
                self.count += 1
                masked[key] = MASK
            else:
                masked[key] = self.mask(value)
        return masked

    def _is_secret_field(self, name: str, value: str) -> bool:
        if not value or not _SECRET_FIELD.search(name) or _PLACEHOLDER.fullmatch(value):
            return False
        if self._any_field_value or name.lower() not in _EVERYDAY_FIELDS:
            return True
        return _LIKE_A_CREDENTIAL.fullmatch(value) is not None

    def _mask_text(self, text: str, secrets: tuple[str, ...]) -> str:
        """Each secret is sought in the whole text, so that where two overlap, no part of either is left."""
        if len(text) < _SHORTEST_SHAPE:
            return text
        known = [secret for secret in secrets if secret in text]
        spans = list(_shape_spans(text))
        if not known and not spans:
            return text
        for secret in known:
            spans += [match.span() for match in re.finditer(re.escape(secret), text)]

        pieces = []
        position = 0
        for start, end in _joined(spans):
            if text[start:end] != MASK:
                self.count += 1
            pieces += [text[position:start], MASK]
            position = end
        masked = "".join(pieces) + text[position:]
        if known:  # a token that was glued to one of them now begins a word
            return self._mask_text(masked, ())
        return masked


def secret_variables(environment: Mapping[str, str] | None = None) -> dict[str, str]:
    """The variables whose names say that they hold a secret. A masker in another process needs no others."""
    if environment is None:
        environment = os.environ  # looked up now, since `datasets` replaces that object
    names = filter(_names_a_secret, environment)
    return {name: environment.get(name, "") for name in names}  # another thread may have removed one


def mask_users_text(value: Any) -> Any:
    """A JSON value from a user or a model, without the secrets that it holds."""
    return Masker(users_text=True).mask(value)


def mask_secret(text: str, secret: str) -> str:
    """Text without one secret that the caller holds, such as an API key, also where JSON has escaped it."""
    if not secret:
        return text
    pattern = r"(?<!\\)"  # from the first of a run of backslashes only, which keeps the time linear
    for character in secret:
        pattern += rf"(?:\\*{re.escape(character)}|\\+u(?i:{ord(character):04x}))"
    return re.sub(pattern, MASK, text)


def _shape_spans(text: str) -> Iterator[_Span]:
    for sign in _signs_in(text.encode(errors="replace").lower(), _SHAPE_SIGNS):
        for match in _compiled(sign.decode()).finditer(text):
            if match.lastgroup != "skip":
                yield match.span()


def _signs_in(lowered: bytes, signs: frozenset[bytes]) -> Iterator[bytes]:
    for anchor, search, sought in _searches(signs):
        if anchor in lowered and search.search(lowered):
            yield from filter(lowered.__contains__, sought)


@lru_cache(maxsize=16)
def _searches(signs: frozenset[bytes]) -> list[tuple[int, re.Pattern[bytes], list[bytes]]]:
    """One pattern for all the signs that share a rare character. That is three times as fast as a pass for each."""
    by_anchor: dict[int, list[bytes]] = {}
    for sign in sorted(signs):
        anchor = next((character for character in _RARE_FIRST if character in sign), sign[0])
        by_anchor.setdefault(anchor, []).append(sign)
    searches = []
    for anchor, sought in by_anchor.items():
        choices = []
        for sign in sought:
            end = sign.index(anchor) + 1
            choices.append(b"(?<=%s)%s" % (re.escape(sign[:end]), re.escape(sign[end:])))
        searches.append((anchor, re.compile(b"%s(?:%s)" % (re.escape(bytes([anchor])), b"|".join(choices))), sought))
    return searches


def _joined(spans: Iterable[_Span]) -> list[_Span]:
    """In order, with those that overlap made one."""
    joined: list[_Span] = []
    for start, end in sorted(spans):
        if joined and start < joined[-1][1]:
            start, earlier_end = joined.pop()
            end = max(end, earlier_end)
        joined.append((start, end))
    return joined


@cache
def _compiled(sign: str) -> re.Pattern[str]:
    return re.compile(_SHAPES[sign], re.ASCII)


@cache
def _names_a_secret(variable: str) -> bool:
    return _SECRET_VARIABLE.search(variable.upper()) is not None


def _may_be_ordinary(variable: str, value: str) -> bool:
    is_path = variable.upper().endswith(("_PATH", "_FILE", "_DIR"))
    is_word = len(value) <= MAX_WORD_CHARACTERS and re.fullmatch("[a-z]+|[0-9]+", value)
    is_field_name = re.fullmatch("[a-z]+(?:_[a-z]+)+", value)  # as in COLUMN_KEY=prompt_id
    return bool(is_path or is_word or is_field_name)


def _spellings(secrets: Iterable[str]) -> tuple[str, ...]:
    """Each as it is and upper-cased."""
    spellings = set()
    for secret in secrets:
        if len(secret) >= MIN_SECRET_CHARACTERS and secret.strip():
            spellings |= {secret, secret.upper()}
    return tuple(sorted(spellings))


@lru_cache(maxsize=8)
def _stored_signs(secrets: tuple[str, ...]) -> frozenset[bytes]:
    """What `may_apply` looks for: every sign and secret as JSON spells it, and the ends of secret fields' names."""
    signs = {f'{end}"' for end in _SECRET_FIELD_ENDS}
    for text in (*_SHAPES, *secrets):
        signs.add(json.dumps(text)[1:-1])
        signs.add(json.dumps(text, ensure_ascii=False)[1:-1])
    encoded = [sign.encode(errors="surrogatepass").lower() for sign in signs]
    encoded += [sign.encode(errors="surrogateescape").lower() for sign in signs]  # a variable may hold any bytes
    return frozenset((*encoded, *_ODD_SPELLINGS))
