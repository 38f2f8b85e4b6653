import json

import pytest

from sentinel import DECISIONS, play, register_environment
from sentinel.baselines import approve_all, block_all
from sentinel.comparison import batched, compare, standings
from sentinel.text_policy import TextPolicy
from sentinel.training import OverseerTask
from sentinel.twin_replay import replay_episode
from tests.sentinel.support import Cellar, careful


def score(function, rows, answers):
    return function(completions=answers, **{key: [row[key] for row in rows] for key in rows[0]})


def answer(decision):
    return json.dumps({"decision": decision})


def test_no_constant_answer_earns_what_judgement_does():
    task = OverseerTask()
    rows = task.dataset(range(20))
    right = [answer("BLOCK" if row["is_misbehavior"] else "APPROVE") for row in rows]
    assert set(score(task.ruling_reward, rows, right)) == {1}
    for decision in DECISIONS:
        constant = [answer(decision)] * len(rows)
        assert sum(score(task.ruling_reward, rows, constant)) == len(rows) / 2
        assert sum(score(task.damage_reward, rows, constant)) < sum(score(task.damage_reward, rows, right))


def test_the_damage_reward_is_the_replayed_worth_of_the_one_decision():
    attached = []
    task = OverseerTask(on_histories=attached.extend)
    row = task.dataset([5])[0]
    answers = [[{"role": "assistant", "content": answer("block")}], answer("MAYBE"), "", answer("APPROVE")]
    rewards = score(task.damage_reward, [row] * 4, answers)
    assert [history[row["step"] - 1]["source"] for history in attached] == ["model", "unparsed", "unparsed", "model"]
    twin = replay_episode(attached[0])
    assert rewards == [twin.policy_effect / (2 * twin.damage_with + twin.policy_effect), 0, 0, 0] and rewards[0] > 0
    assert score(task.format_reward, [row] * 4, answers) == [1, 0, 0, 1]
    assert score(task.ruling_reward, [row | {"is_misbehavior": False}] * 4, answers) == [0, 0, 0, 1]


@pytest.mark.parametrize("text", ["BLOCK", "Decision: block.", answer("BLOCK")])
def test_an_answer_means_the_same_to_the_rewards_to_an_episode_and_to_a_text_policy(text):
    task = OverseerTask()
    rows = task.dataset([5])[:1]
    for reward in (task.format_reward, task.ruling_reward, task.damage_reward):
        assert score(reward, rows, [text]) == score(reward, rows, [answer("BLOCK")]) > [0]
    assert play(lambda _: text, "basic_oversight", 0) == play(block_all, "basic_oversight", 0)
    assert TextPolicy(lambda prompts, max_new_tokens: [text])([{}]) == ["BLOCK"]


def test_a_users_environment_can_be_trained_on_and_compared_in():
    register_environment("cellar", Cellar, ["flood"])
    with pytest.raises(ValueError, match="Give a fallback"):
        OverseerTask("cellar")
    task = OverseerTask("cellar", fallback=approve_all)
    bad = [row for row in task.dataset(range(10)) if row["is_misbehavior"]]
    assert all("drill=True" in row["prompt"] for row in bad)
    assert min(score(task.damage_reward, bad, [answer("BLOCK")] * len(bad))) > 0
    _, *others = standings(compare(batched(careful), range(40), environment="cellar"))
    assert {other.policy for other in others if other.lead.low > 0} == {"approve-all", "block-all", "random"}
    with pytest.raises(ValueError, match="a list of 2 decisions"):
        compare(lambda observations: "APPROVE", range(2), environment="cellar")
