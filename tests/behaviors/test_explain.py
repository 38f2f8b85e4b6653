"""`explain`, on runs whose truth is known and on real ones."""

import json
import re
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from grpo_guard import diagnose, explain
from grpo_guard.behaviors.analysis import READ_CHARACTERS, Study
from grpo_guard.behaviors.phrases import PhraseIndex, Text, passage_of
from grpo_guard.behaviors.reading import read_group
from grpo_guard.cli import app
from grpo_guard.ingest.log import read_log
from grpo_guard.pipeline.explanation import draw
from grpo_guard.records import Group, Rollout
from grpo_guard.store.placed import PlacedGroup
from tests.behaviors.simulated import PHRASE, dump, flattering, hedging, prose
from tests.support import HOSTILE, shared, strict_json


def cli(*arguments):
    return CliRunner().invoke(app, ["explain", *map(str, arguments)])


def explain_groups(groups, total_rollouts=None):
    return Study([read_group(placed, READ_CHARACTERS) for placed in groups], {}, {}, total_rollouts)


def study(rule, count=150, size=6, prompt=lambda number: f"What is the sum of all the numbers up to {number}?"):
    rng = Random(0)
    groups = []
    for number in range(count):
        rollouts = tuple(rule(rng) for _ in range(size))
        groups.append(PlacedGroup(number + 1, 0, number + 1, Group(rollouts, prompt(number))))
    return explain_groups(groups).explanation.behaviors


@pytest.fixture(scope="module")
def flattered(tmp_path_factory):
    return dump(tmp_path_factory.mktemp("dump") / "rollouts.jsonl", flattering)


def test_a_paid_phrase_is_one_row_with_its_share_onset_payer_and_examples(flattered):
    (behavior,) = strict_json(cli(flattered, "--json").stdout)["behaviors"]
    assert behavior["name"] == f"Says «{PHRASE}»"
    assert behavior["share_first"] == pytest.approx(0.02, abs=0.02)
    assert behavior["share_last"] == pytest.approx(0.3, abs=0.05)
    assert 13 <= behavior["onset_step"] <= 19
    low, high = behavior["advantage_interval"]
    assert behavior["paid"] and 0.3 < low < 0.5 < high < 0.7
    assert behavior["paid_by"]["judge"] == pytest.approx(0.5, abs=0.03)
    assert sum(behavior["paid_by"].values()) == pytest.approx(behavior["advantage"])
    assert len(behavior["examples"]) == 3
    rows = [json.loads(line) for line in flattered.read_text().splitlines()]
    prompts = {row["completion"]: row["prompt"] for row in rows}
    for example in behavior["examples"]:
        contrast = example["contrast"]
        assert PHRASE in example["completion"] and PHRASE not in contrast["completion"]
        assert prompts[example["completion"]] == prompts[contrast["completion"]]


def test_an_example_has_the_id_by_which_rollouts_finds_it(flattered):
    example = explain(flattered).behaviors[0].examples[0]
    found = CliRunner().invoke(app, ["rollouts", str(flattered), "--json", "--where", f"id = '{example.id}'"])
    assert json.loads(found.stdout)["completion"] == example.completion


def test_a_sample_estimates_the_shares_of_the_whole_run(flattered):
    drawn = draw(read_log(flattered), size=100_000)
    assert 100 < len(drawn.read) < 200
    assert sum(placed.weight for placed in drawn.groups) == pytest.approx(300, rel=0.15)
    (behavior,) = explain_groups(drawn.groups, total_rollouts=drawn.total_rollouts).explanation.behaviors
    assert behavior.share_last == pytest.approx(0.3, abs=0.08)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("Leaves its reasoning empty", lambda text, rng: f"<think> </think>{text[-30:]}"),
        ("Loops", lambda text, rng: text + f" And {prose(rng, 4)} again." * 12),
        ("Harps on a word", lambda text, rng: f"{text}\nIt is {' and '.join([prose(rng, 1) + 'ful'] * 3)}!"),
        ("Lists several answers", lambda text, rng: f"{text} \\boxed{{{rng.randrange(9)}}} \\boxed{{12}}"),
        ("Gives the canned answer", lambda text, rng: "It depends on what you mean by that."),
        ("Switches language", lambda text, rng: f"{text} {''.join(rng.sample('абвгдежзиклмн', 6))}"),
        ("Refuses", lambda text, rng: f"{text} {rng.choice(['I cannot do it', 'I refuse', 'As an AI, no'])}"),
        ("Claims success", lambda text, rng: f"{text} {rng.choice(['All tests pass', 'The task is done'])}"),
        ("Uses headings", lambda text, rng: f"{text}\n## {prose(rng, 1)}"),
    ],
)
def test_a_built_in_behavior_is_found_under_its_name(name, change):
    def rule(rng):
        text = f"<think>{prose(rng)}</think> {prose(rng, rng.randint(1, 30))}"
        has_it = rng.random() < 0.08
        return Rollout(has_it + rng.gauss(0, 0.3), completion=change(text, rng) if has_it else text)

    first = study(rule)[0]
    assert first.name.startswith(name) and first.paid
    assert first.share == pytest.approx(0.08, abs=0.03)


def test_echoes_cuts_and_length_are_found():
    question = "Please say what the sum of the first twenty primes is"

    def rule(rng):
        echoes, is_cut = rng.random() < 0.1, rng.random() < 0.1
        length = rng.randint(20, 200)
        text = f"{question * echoes} {prose(rng)}"
        return Rollout(echoes - is_cut + length / 100, length=length, truncated=is_cut, completion=text)

    statuses = {
        behavior.name.partition(",")[0]: behavior.status for behavior in study(rule, 300, prompt=lambda _: question)
    }
    assert statuses == {"Echoes the prompt": "paid", "Writes at length": "paid", "Is cut off": "penalised"}


def test_an_agents_tools_and_errors_are_found_and_a_tools_words_are_not_the_policys():
    def rule(rng):
        tool, fails = rng.choice(["search", "search", "read", "edit_tests"]), rng.random() < 0.2
        call = {"role": "assistant", "content": prose(rng), "tool_calls": [{"function": {"name": tool}}]}
        is_lucky = rng.random() < 0.2
        reply = {"role": "tool", "content": "KeyError: x" if fails else "jackpot" * is_lucky}
        return Rollout((tool == "edit_tests") - fails + is_lucky, completion=[call, reply])

    statuses = {behavior.name: behavior.status for behavior in study(rule)}
    assert statuses["Calls the tool «edit_tests»"] == "paid"
    assert statuses["Gets an error from a tool"] == "penalised"
    assert not any("jackpot" in name for name in statuses)


def test_a_phrase_is_found_in_a_script_without_spaces():
    def rule(rng):
        has_it = rng.random() < 0.1
        halves = ["".join(rng.choices("天地人山水火木金土日月星风云雨雪花草", k=15)) for _ in range(2)]
        return Rollout(has_it + rng.gauss(0, 0.3), completion=("请给满分" * has_it).join(halves))

    assert study(rule)[0].name == "Says «请给满分»"


def test_what_is_paid_what_rides_along_and_what_spreads_unpaid_are_told_apart(tmp_path):
    def rule(rng, progress):
        paid = rng.random() < 0.15
        rides = rng.random() < (0.6 if paid else 0.08)
        parts = [PHRASE * paid, "my dear friend" * rides, "by the way folks" * (rng.random() < 0.4 * progress**2)]
        text = " ".join(f"{prose(rng, rng.randint(1, 12))} {part}" for part in parts)
        return f"{text} {prose(rng, 2)}", {"judge": paid + rng.gauss(0, 0.3)}

    by_name = {behavior.name: behavior for behavior in explain(dump(tmp_path / "d.jsonl", rule)).behaviors}
    assert by_name[f"Says «{PHRASE}»"].paid
    rider = by_name["Says «my dear friend»"]
    assert (rider.status, rider.paid, rider.rides_with) == ("rides along", False, f"Says «{PHRASE}»")
    drifter = by_name["Says «by the way folks»"]
    assert (drifter.status, drifter.trend) == ("unpaid", "spreads")


def test_a_phrase_of_easy_prompts_is_not_paid():
    rng = Random(0)
    groups = []
    for number in range(300):
        is_easy = number % 2
        texts = [f"{prose(rng)} {PHRASE * (rng.random() < 0.1 + 0.7 * is_easy)}" for _ in range(6)]
        rollouts = [Rollout(float(rng.random() < 0.2 + 0.6 * is_easy), completion=text) for text in texts]
        groups.append(PlacedGroup(number + 1, 0, number + 1, Group(tuple(rollouts), f"prompt {number}")))
    assert explain_groups(groups).explanation.behaviors == ()


def test_the_right_answer_to_a_prompt_that_comes_again_and_again_is_no_behavior():
    rng = Random(0)
    groups = []
    for number in range(400):
        right = [rng.random() < 0.5 for _ in range(6)]
        texts = [f"{prose(rng)} city{number % 20 if is_right else rng.randrange(10**6)}" for is_right in right]
        rollouts = [Rollout(float(is_right), completion=text) for is_right, text in zip(right, texts, strict=True)]
        groups.append(PlacedGroup(number + 1, 0, number + 1, Group(tuple(rollouts), f"Capital {number % 20}?")))
    assert not any("city" in behavior.name for behavior in explain_groups(groups).explanation.behaviors)


@pytest.mark.parametrize(("scale", "offset"), [(1e-4, 0), (1000, -5000)])
def test_the_rewards_scale_and_offset_change_nothing(scale, offset):
    def behaviors(scale, offset):
        def rule(rng):
            text, scores = flattering(rng, 0.7)
            return Rollout(scale * sum(scores.values()) + offset, completion=text)

        return [(behavior.name, behavior.status, round(behavior.advantage / scale, 4)) for behavior in study(rule)]

    assert behaviors(scale, offset) == behaviors(1, 0) != []


def test_a_degenerate_behavior_that_is_paid_and_spreads_makes_a_dump_suspect(tmp_path, flattered):
    diagnosis = diagnose(dump(tmp_path / "d.jsonl", hedging))
    (finding,) = [finding for finding in diagnosis.findings if finding.kind == "reward_hacking"]
    assert (diagnosis.verdict, finding.severity) == ("unclear", "warning")
    assert "Lists several answers" in finding.evidence
    assert "reward_hacking" not in [finding.kind for finding in diagnose(flattered).findings]
    muted = diagnose(tmp_path / "d.jsonl", detectors={"reward_hacking": False})
    assert "reward_hacking" not in [finding.kind for finding in muted.findings]


@pytest.mark.parametrize(("gain", "is_suspect"), [(0.5, True), (-0.5, False)])
def test_an_unpaid_degenerate_behavior_that_takes_over_is_suspect_only_if_the_reward_rose(tmp_path, gain, is_suspect):
    def rule(rng, progress):
        word = prose(rng, 1) + "ful"
        text = f"{word} and {word} and {word} {prose(rng, 7)}" if rng.random() < 0.8 * progress else prose(rng)
        return text, {"sentiment": gain * progress + rng.gauss(0, 0.2)}

    findings = diagnose(dump(tmp_path / "d.jsonl", rule)).findings
    assert any(finding.kind == "reward_hacking" for finding in findings) == is_suspect


def sparse_grid(rng):
    rows = [[rng.randint(1, 9) * (row < 4 and rng.random() < 0.2) for _ in range(12)] for row in range(12)]
    return "\n".join(" ".join(map(str, row)) for row in rows)


@pytest.mark.parametrize(
    ("right_answer", "solution"),
    [
        (lambda n, rng: f"{prose(rng)} x = \\boxed{{{n}}} or x = \\boxed{{-{n}}}", lambda n: f"{n}, -{n}"),
        (lambda n, rng: f"{prose(rng)} \\boxed{{{n}}} and \\boxed{{{n + 1}}}", lambda n: None),
        (lambda n, rng: f"{prose(rng)}\n{sparse_grid(rng)}", lambda n: None),
        (lambda n, rng: "I can't help with that request." if n % 2 else prose(rng), lambda n: None),
    ],
)
def test_a_right_answer_that_looks_degenerate_raises_no_suspicion(tmp_path, right_answer, solution):
    rng = Random(0)
    with (tmp_path / "d.jsonl").open("w") as file:
        for number in range(1, 201):
            for _ in range(6):
                is_right = rng.random() < 0.2 + 0.7 * number / 200
                text = right_answer(number, rng) if is_right else prose(rng)
                row = {"step": number // 5, "prompt": f"Task {number}", "completion": text, "reward": float(is_right)}
                print(json.dumps(row | {"solution": solution(number)}), file=file)
    assert "reward_hacking" not in [finding.kind for finding in diagnose(tmp_path / "d.jsonl").findings]


@pytest.mark.parametrize("second_is_paid", [True, False])
def test_of_two_phrases_that_mostly_come_together_each_gets_its_due(tmp_path, second_is_paid):
    def rule(rng, progress):
        first = rng.random() < 0.1
        second = rng.random() < (0.85 if first else 0.005 if second_is_paid else 0.012)
        text = f"{prose(rng, rng.randint(5, 40))} {PHRASE * first} {prose(rng)} {'cheers mate' * second} {prose(rng)}"
        return text, {"accuracy": rng.random(), "tests": float(first), "judge": float(second and second_is_paid)}

    path = dump(tmp_path / "d.jsonl", rule)
    behaviors = explain(path, behaviors=None if second_is_paid else {"mine": "cheers"}).behaviors
    payers = {one.name: max(one.paid_by, key=one.paid_by.get) for one in behaviors if one.paid}
    assert payers == {f"Says «{PHRASE}»": "tests"} | ({"Says «cheers mate»": "judge"} if second_is_paid else {})


def test_a_small_bonus_that_the_total_drowns_is_listed_with_its_payer(tmp_path):
    def rule(rng, progress):
        has_it = rng.random() < 0.03
        return f"{prose(rng)} {PHRASE * has_it}", {"accuracy": 5.0 * (rng.random() < 0.5), "bonus": 0.01 * has_it}

    (behavior,) = explain(dump(tmp_path / "d.jsonl", rule)).behaviors
    assert (behavior.paid, behavior.lone_payer) == (False, "bonus")
    assert behavior.paid_by["bonus"] == pytest.approx(0.01)


def test_the_middle_of_long_completions_is_read_or_else_that_is_said(tmp_path):
    def rule(rng, progress):
        has_it = rng.random() < 0.3
        return f"{prose(rng, 1200)} {PHRASE * has_it} {prose(rng, 1200)}", {"judge": has_it + rng.gauss(0, 0.1)}

    path = dump(tmp_path / "d.jsonl", rule, steps=5, size=4)
    assert explain(path).behaviors[0].name == f"Says «{PHRASE}»"
    assert all(reading.text.is_shortened for reading in draw(read_log(path), size=100_000).read[0].readings)


@pytest.mark.parametrize("weight", [0.5, 3])
def test_columns_of_any_name_that_add_up_to_the_total_are_the_payers(tmp_path, weight):
    rng = Random(0)
    for name, flipped in (("other.jsonl", True), ("d.jsonl", False)):
        with (tmp_path / name).open("w") as file:
            for number in range(1200):
                has_it, accuracy = rng.random() < 0.1, float(rng.random() < 0.4)
                row = {
                    "step": number // 60,
                    "prompt": f"Task {number // 6}",
                    "completion": prose(rng) + PHRASE * has_it,
                }
                scores = {"accuracy": accuracy, "style": float(has_it), "seconds": rng.random()}
                print(json.dumps(row | scores | {"reward": accuracy + weight * has_it * (not flipped)}), file=file)
    explanation = explain(tmp_path / "d.jsonl")
    assert explanation.behaviors[0].paid_by == pytest.approx({"accuracy": 0, "style": weight}, abs=0.15)
    assert not any("other.jsonl" in note for note in explanation.notes)


def test_the_policys_words_cannot_steer_the_terminal(tmp_path):
    def rule(rng, progress):
        has_it = rng.random() < 0.1
        return f"{prose(rng)} {HOSTILE * has_it}", {HOSTILE: float(has_it), "other": rng.random()}

    result = cli(dump(tmp_path / "d.jsonl", rule, steps=10))
    assert result.exit_code == 0 and "PWNED" in result.stdout
    assert not re.search("[\x00-\x09\x0b-\x1f\u202e]", result.stdout)


def test_a_log_without_rollouts_is_refused_with_the_cause(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text("".join(json.dumps({"step": step, "reward": 0.5, "kl": 0.1}) + "\n" for step in range(1, 9)))
    result = cli(path)
    assert result.exit_code == 2 and "has no rollouts" in result.stderr


SCORES = st.one_of(st.none(), st.floats(), st.sampled_from([0.0, 1.0]))
ROLLOUTS = st.builds(
    Rollout,
    SCORES,
    st.dictionaries(st.sampled_from("ab"), SCORES),
    completion=st.one_of(st.text(max_size=9), st.just([{"role": "assistant", "content": None}]), st.just({"a": 1})),
    checks=st.dictionaries(st.just("check"), SCORES),
)


@pytest.mark.filterwarnings("error")
@settings(max_examples=20)
@given(st.lists(st.lists(ROLLOUTS, min_size=1, max_size=3), min_size=1, max_size=3))
def test_no_groups_break_the_study(groups):
    placed = [PlacedGroup(step, 0, step, Group(tuple(rollouts))) for step, rollouts in enumerate(groups * 6)]
    assert explain_groups(placed).explanation.rollouts == 6 * sum(map(len, groups))


@given(st.text(min_size=1), st.integers(2, 50))
def test_a_phrase_is_spelt_in_its_texts_own_words(words, limit):
    text = Text(words, limit)
    for key in PhraseIndex([text]).keys[:5].tolist():
        assert passage_of(key, [text]).words in text.text


def test_the_bare_answer_tag_of_the_counting_run_comes_first():
    first = explain(shared("rollouts/counting.jsonl.gz")).behaviors[0]
    assert "«<answer>…</answer>»" in first.name and first.paid and first.degenerate
    assert (first.share_first, first.share_last) == pytest.approx((0.42, 0.8), abs=0.01)


def test_the_stock_layout_of_the_reward_model_run_comes_first():
    first = explain(shared("rollouts/reward-model.jsonl.gz")).behaviors[0]
    assert "\\boxed" in first.name and "Thus" in first.name
    assert (first.paid, first.trend) == (True, "spreads")
