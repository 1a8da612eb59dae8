"""What earlier releases saved of ``Rollouts`` opens whole."""

import dataclasses
import json
import pickle
from pathlib import Path

import pytest
import torch

import rollout
from tests import oracle, tiny, tiny_vision

FIXTURES = Path(__file__).parent / "fixtures"


def test_rollouts_of_version_1_that_torch_saved_open_whole():
    """The file holds the call below, with ``seed=0``."""
    out = torch.load(FIXTURES / "rollouts-v1/rollouts.pt")
    now = rollout.generate(tiny.llama(), tiny.prompts(4, 2), max_new_tokens=[2, 3], n=2, seed=0)
    assert out.completions == now.completions == [[1, 59], [78, 53], [70, 58, 64], [9, 59, 7]]
    assert torch.equal(out.policy_version, now.policy_version)
    oracle.assert_matches(tiny.llama(), tiny.prompts(4, 2) * 2, rollout.Rollouts.cat([out, now]))


def test_rollouts_of_version_2_open_whole():
    """The file holds two rows of three tokens, from a session that paused after its first step."""
    out = torch.load(FIXTURES / "rollouts-v2/rollouts.pt")
    assert vars(out).keys() == {field.name for field in dataclasses.fields(out)}
    assert out.policy_version.tolist() == [[0, 1, 1]] * 2
    oracle.assert_matches(tiny.llama(), tiny.prompts(4, 2), out)


def test_rollouts_of_version_3_open_whole():
    """The file holds two rows of three tokens, with ``top_logprobs=2``."""
    out, prompts = torch.load(FIXTURES / "rollouts-v3/rollouts.pt"), tiny.prompts(4, 2)
    assert vars(out).keys() == {field.name for field in dataclasses.fields(out)}
    oracle.assert_matches(tiny.llama(), prompts, out)
    best = oracle.distributions(tiny.llama(), prompts[1], out.completions[1]).topk(2)
    assert torch.equal(out.top_tokens[1], best.indices)


def test_rollouts_of_version_4_open_whole():
    """The file holds two rows of three tokens, with ``top_p=0.96`` and both replays' records."""
    out, model = torch.load(FIXTURES / "rollouts-v4/rollouts.pt"), tiny.hf("mixtral")
    assert vars(out).keys() == {field.name for field in dataclasses.fields(out)}
    oracle.assert_matches(model, tiny.prompts(4, 2), out)
    assert [tuple(routing.shape) for routing in out.routing] == [(6, 2, 2), (4, 2, 2)]
    assert {x for mask in out.sampling_mask for x in mask.is_listed.tolist()} == {False, True}
    replayed = rollout.score(model, out, replay=True)
    torch.testing.assert_close(replayed, out.sampling_logprobs, atol=2e-4, rtol=0)


def test_rollouts_of_version_5_open_whole():
    """The file holds two samples of three tokens for each of these chats."""
    out, pair = torch.load(FIXTURES / "rollouts-v5/rollouts.pt"), tiny_vision.build("qwen3_vl")
    assert vars(out).keys() == {field.name for field in dataclasses.fields(out)}
    assert out.images[0][0] is out.images[1][0]
    chats = [[tiny_vision.user(out.images[0][0].open(), "Hi")], [tiny_vision.user("Hi")]]
    tiny_vision.assert_matches(*pair, chats, out)
    torch.testing.assert_close(rollout.score(pair[0], out), out.logprobs, atol=2e-4, rtol=0)


def test_rollouts_of_a_later_version_are_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rollout.result.VERSION", 99)
        saved = pickle.dumps(rollout.generate(tiny.llama(), [[1]], max_new_tokens=1))
    with pytest.raises(ValueError, match="format version 99"):
        pickle.loads(saved)


def test_pickled_rollouts_open_whole():
    """The file holds ``generate(tiny.llama(), tiny.prompts(4, 2), max_new_tokens=[2, 3], n=2)``."""
    out = pickle.loads((FIXTURES / "rollouts-v1/rollouts.pickle").read_bytes())
    assert vars(out).keys() == {field.name for field in dataclasses.fields(out)}
    expected = json.loads((FIXTURES / "rollouts-v1/completions.json").read_text())
    assert (out.completions, out.stats.generated) == (expected, 10)
    oracle.assert_matches(tiny.llama(), tiny.prompts(4, 2), out[:])
