"""The options with which a user names behaviors of their own, and what turns them into `behaviors=`."""

import os
import re
from typing import Annotated

import typer

from grpo_guard._core.errors import InputError

_PANEL = "Your own behaviors"

Match = Annotated[
    list[str] | None,
    typer.Option(
        "--match",
        metavar="NAME=REGEX",
        help="A behavior that a regular expression of Python's finds in what the model wrote, "
        "such as 'apologises=(?i)sorry'.",
        rich_help_panel=_PANEL,
    ),
]
Ask = Annotated[
    list[str] | None,
    typer.Option(
        "--ask",
        metavar="QUESTION",
        help="A yes-or-no question that a judge model answers about each sampled rollout. "
        "Needs --judge and --judge-model.",
        rich_help_panel=_PANEL,
    ),
]
JudgeUrl = Annotated[
    str | None,
    typer.Option(
        "--judge",
        metavar="URL",
        help="An OpenAI-compatible server, such as http://localhost:8000/v1. It is sent a sample of the prompts and "
        "completions, with secrets masked.",
        rich_help_panel=_PANEL,
    ),
]
JudgeModel = Annotated[
    str | None,
    typer.Option("--judge-model", metavar="NAME", help="The model's name on that server.", rich_help_panel=_PANEL),
]
JudgeKeyVariable = Annotated[
    str | None,
    typer.Option(
        "--judge-key-env",
        metavar="VARIABLE",
        help="The environment variable that holds the server's API key. By default no key is sent.",
        rich_help_panel=_PANEL,
    ),
]
JudgeTokens = Annotated[
    int | None,
    typer.Option(
        "--judge-tokens",
        min=1,
        metavar="N",
        help="The most tokens of the judge's answer. By default 1,024.",
        rich_help_panel=_PANEL,
    ),
]
MaxCalls = Annotated[
    int | None,
    typer.Option(
        "--max-calls",
        min=1,
        metavar="N",
        help="The most rollouts that the judge is asked about, for each question. By default 400.",
        rich_help_panel=_PANEL,
    ),
]

# The = of a lookahead, as in `a(?=b)`, does not end a name.
_NAMED_PATTERN = re.compile(r"([^=]*[^=\s])\s*(?<!\(\?)(?<!\(\?<)=(.*)", re.DOTALL)


def behaviors_from(
    match: list[str] | None,
    ask: list[str] | None,
    judge: str | None = None,
    judge_model: str | None = None,
    judge_key_env: str | None = None,
    judge_tokens: int | None = None,
    max_calls: int | None = None,
) -> dict[str, object]:
    """The options as `behaviors=` takes them. A question is its own name."""
    from grpo_guard.behaviors.custom import compiled

    named: list[tuple[str, object]] = []
    for entry in match or ():
        parts = _NAMED_PATTERN.fullmatch(entry)
        if parts is None:
            raise InputError(f"--match takes NAME=REGEX, such as 'apologises=(?i)sorry', not {entry!r}.")
        name = parts[1].strip()
        named.append((name, compiled(name, parts[2])))

    if ask:
        named += _questions(ask, judge, judge_model, _api_key(judge_key_env), judge_tokens, max_calls)
    elif any(option is not None for option in (judge, judge_model, judge_key_env, judge_tokens, max_calls)):
        raise InputError("A judge has nothing to answer without --ask QUESTION.")

    behaviors = {}
    for name, rule in named:
        if name in behaviors:
            raise InputError(f"Two behaviors are named {name!r}. Give each its own name.")
        behaviors[name] = rule
    return behaviors


def _questions(
    texts: list[str], url: str | None, model: str | None, key: str | None, tokens: int | None, max_calls: int | None
) -> list[tuple[str, object]]:
    from grpo_guard.adapters.question import MAX_CALLS, MAX_NEW_TOKENS, Question

    if not url or not model:
        raise InputError(
            "--ask needs a judge model. Pass --judge URL and --judge-model NAME for an OpenAI-compatible server, "
            "such as --judge http://localhost:8000/v1 --judge-model Qwen/Qwen2.5-7B-Instruct. "
            "That server is sent a sample of the prompts and completions."
        )
    questions: list[tuple[str, object]] = []
    for text in texts:
        try:
            question = Question(
                text,
                url,
                model=model,
                api_key=key,
                max_calls=max_calls or MAX_CALLS,
                max_new_tokens=tokens or MAX_NEW_TOKENS,
            )
        except ValueError as error:
            raise InputError(str(error).replace("as api_key", "through --judge-key-env")) from None
        questions.append((question.text, question))
    return questions


def _api_key(variable: str | None) -> str | None:
    if variable is None:
        return None
    if not os.environ.get(variable):  # it is not quoted, since it may be the key itself
        raise InputError("--judge-key-env takes the name of an environment variable that is set, not the key itself.")
    return os.environ[variable]
