"""The `explain` command. Heavy imports stay inside it, so that `--help` is quick."""

import json
from pathlib import Path
from typing import Annotated

import typer

from grpo_guard.cli import asking
from grpo_guard.cli.options import REPORTS, AsJson, Map, Run, name_map
from grpo_guard.store.files import strict


def explain(
    path: Annotated[
        Path, typer.Argument(help="A run folder, a reports folder for its newest run, a pack, or a dump.")
    ] = REPORTS,
    examples: Annotated[int, typer.Option(min=0, max=3, help="How many to print of each behavior.")] = 1,
    as_json: AsJson = False,
    run: Run = None,
    names: Map = None,
    match: asking.Match = None,
    ask: asking.Ask = None,
    judge: asking.JudgeUrl = None,
    judge_model: asking.JudgeModel = None,
    judge_key_env: asking.JudgeKeyVariable = None,
    judge_tokens: asking.JudgeTokens = None,
    max_calls: asking.MaxCalls = None,
) -> None:
    """Say what a run is teaching the model, and which reward pays for it."""
    from grpo_guard.ingest.log import read_log
    from grpo_guard.pipeline.explanation import explain_log
    from grpo_guard.report.explanation import explanation_text

    behaviors = asking.behaviors_from(match, ask, judge, judge_model, judge_key_env, judge_tokens, max_calls)
    explanation = explain_log(read_log(path, run, names=name_map(names), prefers_dump=True), behaviors)
    typer.echo(json.dumps(strict(explanation), indent=2) if as_json else explanation_text(explanation, examples))
