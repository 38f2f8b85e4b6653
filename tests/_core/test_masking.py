import json
import random
import re

import pytest

from grpo_guard._core.masking import MASK, Masker, mask_secret, mask_users_text
from tests._core.support import SECRETS, TAIL


@pytest.mark.parametrize("secret", SECRETS)
def test_each_kind_of_secret_is_found_in_stored_json(secret):
    masker, record = Masker({"JUDGE_API_KEY": SECRETS[-1]}), {"text": f"line\n{secret} more"}
    assert masker.may_apply(json.dumps(record).encode())
    assert re.fullmatch(r"line\n(?:(?!A1).)*<REDACTED>\S* more", masker.mask(record)["text"])


@pytest.mark.parametrize("escape", [r"\n", r"\t", r"\u0020", "%20", "\x1b[31m", "\x1b[0m", "\x1b[1;4m", "\x1b[m"])
@pytest.mark.parametrize("start", ["hf_", "sk-", "glpat-"])
def test_a_token_is_found_right_after_an_escape(escape, start):
    assert Masker({}).mask(f"x{escape}{start}{TAIL}") == f"x{escape}{MASK}"


def test_a_column_called_secret_keeps_its_word_in_a_run_and_loses_it_in_settings_and_packs():
    row = {"secret": "crane", "token": "USDC", "password": "hunter2", "api_key": TAIL}
    assert Masker({}, users_text=True).mask(row) == Masker({}).mask(row) == row | {"api_key": MASK, "password": MASK}
    assert Masker({}, any_field_value=True).mask(row) == dict.fromkeys(row, MASK)


def test_ordinary_text_and_settings_are_not_masked():
    masker = Masker(
        {
            "TOKENIZERS_PARALLELISM": "disabled1",
            "DB_PASSWORD": "postgres",
            "HF_TOKEN_PATH": "/my/token",
            "COLUMN_KEY": "max_tokens",
        }
    )
    record = {"eos_token": "</s>", "hub_token": "<HUB_TOKEN>", "key": "a", "max_tokens": 8, "task": f"task-{TAIL}"}
    record["text"] = "postgres at /my/token is disabled1; see https://example.invalid/@me, or sk-learn-is-a-library-too"
    assert (masker.mask(record), masker.count) == (record, 0)


@pytest.mark.parametrize("text", ["discord://1234/s3cr3t-of-a-hook", '{"api_key": "s3cr3t-of-a-model"}'])
def test_a_secret_that_a_completion_prints_is_masked(text):
    masker = Masker({})
    assert (masker.may_apply(json.dumps(text).encode()), "s3cr3t" in masker.mask(text)) == (True, False)


@pytest.mark.parametrize("secret", SECRETS)
def test_an_upper_cased_secret_is_found_within_other_text(secret):
    masked = Masker({"JUDGE_API_KEY": SECRETS[-1]}).mask({f"decisions.{secret.upper()} seen": 1})
    assert TAIL[:4].upper() not in next(iter(masked))


@pytest.mark.parametrize(
    "text",
    [
        f"hf_{TAIL}from-the-environment",
        f"from-the-environmenthf_{TAIL}",
        f"sk-{TAIL}from-the-environment{TAIL}",
        f"glpat-{TAIL}-----BEGIN PRIVATE KEY-----\n{TAIL}",
    ],
)
def test_no_part_is_left_of_two_secrets_that_touch(text):
    assert Masker({"A_KEY": "from-the-environment"}).mask(text).replace(MASK, "") == ""


def test_two_secret_keys_stay_two_entries():
    assert Masker({}).mask({f"hf_{TAIL}": 1, f"ghp_{TAIL}": 2}) == {MASK: 1, f"{MASK}#2": 2}


@pytest.mark.parametrize("piece", ["eyJ-", "sk-", "sk-a-", "://", "://a", "-----BEGIN ", "token=", "hf_", "\\"])
def test_a_huge_text_of_near_misses_is_gone_through(piece):
    text = piece * 200_000 + "a"
    assert MASK not in Masker({}).mask(text + " private key-----")
    assert mask_secret(text, "s3cr3t") == text


def spellings(record):
    plain = json.dumps(record)
    yield plain.encode()
    yield json.dumps(record, ensure_ascii=False, indent=1).encode()
    yield plain.replace("/", "\\/").encode()
    yield plain.replace("=", "\\u003d").replace("_", "\\u005F").encode()
    yield plain.encode("utf-16")


def test_the_quick_check_never_passes_what_would_be_masked():
    pieces = [
        *SECRETS,
        *map(str.upper, SECRETS),
        "token",
        "api_key",
        "Password",
        "\u017fecret",
        "\n",
        " ",
        "é",
        '"',
        "/",
    ]
    choose = random.Random(0)
    masker = Masker({"JUDGE_API_KEY": SECRETS[-1]})

    def text():
        whole = "".join(choose.choices(pieces, k=choose.randint(1, 2)))
        return whole[choose.choice([0, 0, 3, 8]) : choose.choice([None, None, 12, 30])]

    changed = 0
    for _ in range(3000):
        record = {text(): choose.choice([text(), "x", [text()]])}
        if masker.mask(record) != record:
            changed += 1
            assert all(map(masker.may_apply, spellings(record))), record
    assert changed > 1000


def test_the_quick_check_passes_a_row_of_metrics():
    assert not Masker({}).may_apply(json.dumps({"num_tokens": 9, "rewards/format/mean": 0.5}).encode())


def test_a_secret_is_known_after_a_library_has_replaced_the_environment(monkeypatch):
    monkeypatch.setattr("os.environ", {"JUDGE_API_KEY": "zq7canary-Of-The-Judge"})
    assert mask_users_text("It printed zq7canary-Of-The-Judge.") == f"It printed {MASK}."
