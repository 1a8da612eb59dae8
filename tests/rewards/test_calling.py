import numpy as np
import pytest
import torch

from rollout.data.examples import Example
from rollout.engine.snapshot import Snapshot
from rollout.rewards.calling import Position, Reward, RewardCalls
from rollout.rewards.conventions import ByName
from rollout.rewards.episodes import Episode

SAMPLES = [
    Episode(
        Example(f"p{i}", {"answer": 10 * i}, f"data.csv, line {i}"),
        [Snapshot(prompt=[i], completion=[7, i])],
        text=f"c{i}",
    )
    for i in range(5)
]


def rewarded(episodes, **weighted):
    rewards = [
        Reward(k, ByName(f"the reward {k}", f), weight) for k, (weight, f) in weighted.items()
    ]
    calls = RewardCalls(rewards, Position())
    calls.start_the_rest(episodes)
    calls.finish(episodes)
    return [episode.score for episode in episodes]


def scores(function, episodes):
    return [score.by_name["mine"] for score in rewarded(episodes, mine=(1, function))]


def test_a_function_gets_what_it_asks_for():
    seen = []

    def everything(*, prompts, completions, **columns):
        seen.append((prompts, completions, columns))
        return [0, 1]

    def some(completion_ids, answer, scale=2):
        return [scale * (ids[-1] + x) for ids, x in zip(completion_ids, answer, strict=True)]

    found = rewarded(SAMPLES[1:3], a=(0.5, everything), b=(-1, some))
    assert seen == [(["p1", "p2"], ["c1", "c2"], {"answer": [10, 20]})]
    assert [score.total for score in found] == [-22, -43.5]
    assert found[1].parts == {"reward/a": 1, "reward/b": 44}


def test_kwargs_also_hold_the_ids_and_the_trainers_arguments_as_in_trl():
    seen = {}
    scores(lambda completions, **kwargs: seen.update(kwargs) or [0], SAMPLES[1:2])
    assert (seen["answer"], seen["completion_ids"]) == ([10], [[7, 1]])
    assert seen["trainer_state"].global_step == 0


def test_messages_are_answered_with_messages_and_cannot_be_spoiled():
    def spoil(prompts, completions):
        prompts[0].extend(completions[0])
        return [len(prompts[0]) * (prompts[0][-1] == {"role": "assistant", "content": "yes"})]

    sample = Episode(Example([{"role": "user", "content": "hi"}]), [Snapshot()], text="yes")
    sample.messages.append({"role": "assistant", "content": "yes"})
    assert [scores(spoil, [sample]) for _ in range(2)] == [[2], [2]]


@pytest.mark.parametrize(
    "result", [(True, 0), np.array([1, 0]), torch.tensor([1.0, 0]), list(torch.tensor([1, 0]))]
)
def test_any_sequence_of_numbers_will_do(result):
    assert scores(lambda completions: result, SAMPLES[:2]) == [1.0, 0.0]


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 1e39, 10**400, "1", [1.0], {"acc": 1}])
def test_a_bad_value_names_the_reward_and_its_sample(bad):
    with pytest.raises(ValueError, match=r"reward mine .* 'c3' .* 'p3' \(data.csv, line 3\)"):
        scores(lambda completions: [0, 0, 0, bad, 0], SAMPLES)


@pytest.mark.parametrize("result", [[1.0], [0] * 6, 1.0, None, "abcde"])
def test_a_wrong_length_names_the_reward(result):
    with pytest.raises(ValueError, match=r"reward mine must return a list of 5 .* 'c0'"):
        scores(lambda completions: result, SAMPLES)


@pytest.mark.parametrize(("start", "which"), [(3, "the completion"), (0, "4 samples together.*")])
def test_an_exception_names_its_line_and_samples_and_the_reward_is_not_called_again(start, which):
    calls = []
    with pytest.raises(
        ValueError, match=rf"mine raised ZeroDiv.*ing.py:\d+, on {which} 'c{start}'"
    ):
        scores(lambda answer: calls.append(1) or [1 / (x - 30) for x in answer], SAMPLES[start:4])
    assert calls == [1]
