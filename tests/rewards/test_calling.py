import numpy as np
import pytest
import torch

from rollout.rewards.calling import compute_rewards
from rollout.rewards.function import Reward
from rollout.train.data import Example, Position, Sample

SAMPLES = [
    Sample(Example(f"p{i}", [i], {"answer": 10 * i}, f"data.csv, line {i}"), f"c{i}", [7, i])
    for i in range(5)
]
START = Position(step=0, steps=1, epoch=0)


def scores(function, samples):
    return compute_rewards([Reward("mine", 1, function)], samples, START).parts["reward/mine"]


def test_a_function_gets_what_it_asks_for():
    seen = []

    def everything(*, prompts, completions, **columns):
        seen.append((prompts, completions, columns))
        return [0, 1]

    def some(completion_ids, answer, scale=2):
        return [scale * (ids[-1] + x) for ids, x in zip(completion_ids, answer, strict=True)]

    found = compute_rewards(
        [Reward("a", 0.5, everything), Reward("b", -1, some)], SAMPLES[1:3], START
    )
    assert seen == [(["p1", "p2"], ["c1", "c2"], {"answer": [10, 20]})]
    assert found.totals == [-22, -43.5]
    assert found.parts == {"reward/a": [0, 1], "reward/b": [22, 44]}


def test_messages_are_answered_with_messages_and_cannot_be_spoiled():
    def spoil(prompts, completions):
        prompts[0].extend(completions[0])
        return [len(prompts[0]) * (prompts[0][-1] == {"role": "assistant", "content": "yes"})]

    sample = Sample(Example([{"role": "user", "content": "hi"}], [1], {}, ""), "yes", [2])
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


def test_an_exception_names_the_sample_that_raises_it():
    with pytest.raises(ValueError, match=r"mine raised ZeroDiv.*test_calling.py:\d+, on .* 'c3'"):
        scores(lambda answer: [1 / (x - 30) for x in answer], SAMPLES)


def test_an_exception_of_the_whole_batch_blames_no_single_sample():
    with pytest.raises(ValueError, match="on 5 samples together"):
        scores(lambda answer: [1 / (len(answer) - 5)], SAMPLES)
