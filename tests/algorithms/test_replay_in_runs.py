"""Both replays and the importance weight, in whole runs. The oracle's test has their gradients."""

import json
from pathlib import Path

import pytest
import torch

from rollout.algorithms.algorithm import Algorithm
from rollout.algorithms.importance import ImportanceOptions, importance
from rollout.errors import InputError
from rollout.result import Rollouts
from tests import marks, tiny
from tests.distributed.test_training import GRADIENTS, STEADY, assert_same_gradients, start
from tests.runs import history, last_checkpoint, weights

pytestmark = pytest.mark.slow


@pytest.fixture
def experts(train, tokenizer):
    """The override for a policy whose first two layers are dense."""
    sizes = {"vocab_size": tiny.BYTE_VOCAB, "num_hidden_layers": 4, "first_k_dense_replace": 2}
    model = tiny.hf("deepseek_v3", **tiny.SETTINGS["deepseek_v3"] | sizes)
    model.save_pretrained("experts")
    tokenizer.save_pretrained("experts")
    return "policy_model={_component_: rollout.hub.transformers_model, name: ./experts}"


@pytest.fixture
def scored(monkeypatch):
    """Each forward of the policy in training: its rows, and what it gave."""
    found, real = [], Algorithm.scores

    def scores(self, out, **wanted):
        found.append((out, real(self, out, **wanted)))
        return found[-1][1]

    monkeypatch.setattr(Algorithm, "scores", scores)
    return found


def test_nothing_is_kept_where_there_is_nothing_to_replay(train, recipe, scored):
    train(recipe, "max_steps=1")
    assert all(out.sampling_mask is out.routing is None for out, _ in scored)
    assert "routing_mismatch" not in history()[0]


def test_ids_that_the_tokenizer_lacks_are_replayed_with_no_key_set(fit, recipe, scored):
    fit(recipe, policy_model=tiny.llama(vocab=400), max_steps=1)
    out, scores = scored[0]
    torch.testing.assert_close(scores.logprobs, out.sampling_logprobs, atol=2e-4, rtol=0)
    assert (out.sampling_logprobs - out.logprobs).max() > 0.1


@pytest.mark.parametrize(
    "sampling", ["top_k=5", marks.slow("top_p=0.97"), marks.slow("regex='[!-~]{2,9}'")]
)
def test_partial_rollouts_replay_both_and_resume_with_the_same_bits(
    train, recipe, experts, sampling, scored
):
    keys = [
        experts,
        STEADY,
        "partial_rollouts=true",
        "groups_in_flight=8",
        "max_generated_tokens=12",
    ]
    keys += [sampling, "ppo_batch_size=null", "ppo_epochs=1"]
    train(recipe, *keys)
    assert history()[-1]["max_staleness"] > 0
    assert all(step["logprob_gap"] is None or step["logprob_gap"] < 2e-4 for step in history())
    for out, scores in scored:
        assert [len(x) + 1 for x in out.routing] == out.attention_mask.sum(1).tolist()
        is_new = out.response_mask & ((scores.whole_logprobs - out.logprobs).abs() < 1e-5)
        assert ((scores.logprobs - out.sampling_logprobs).abs() * is_new).max() < 2e-3
    train(recipe, *keys, "output_dir=resumed", "max_steps=2")
    groups = json.loads(Path(last_checkpoint("resumed"), "unfinished.json").read_text())
    stored = {name for group in groups for row in group["rows"] for name in row}
    assert "set_tokens" in stored
    assert "routing" in stored or "regex" in sampling  # a row has it once it has stopped
    train(recipe, *keys, "output_dir=resumed", "resume_from_checkpoint=true")
    torch.testing.assert_close(weights("resumed"), weights(), atol=0, rtol=0)


def test_the_share_that_would_be_routed_otherwise_is_logged(train, recipe, experts):
    train(recipe, experts, "max_steps=1", "ppo_epochs=1", "ppo_batch_size=null")
    train(recipe, experts, "max_steps=1", "ppo_epochs=3", "optimizer.lr=0.03", "output_dir=moved")
    assert history()[0]["routing_mismatch"] == 0 < history("moved")[0]["routing_mismatch"] < 1


@pytest.mark.parametrize("stages", [marks.slow(1), 2])
def test_two_ranks_replay_as_one_does(train, experts, stages):
    keys = [experts, *GRADIENTS, "max_generated_tokens=12", "top_k=70", "ppo_epochs=2"]
    keys += ["enable_activation_checkpointing=true", "kl_coeff=0.1"]
    start(2, train, "grpo", *keys, f"pipeline_stages={stages}").wait().require_success()
    train("grpo", STEADY, *keys, "output_dir=alone")
    assert history()[0]["routing_mismatch"] > 0
    assert_same_gradients("out", "alone")


def test_a_teacher_that_equals_the_policy_teaches_nothing_under_a_grammar(train):
    teacher = f"teacher_model={{_component_: rollout.hub.transformers_model, name: {train.folder}}}"
    train("grpo", teacher, "rewards=[]", "max_steps=1", "regex='[a-c]{3}'", "kl_coeff=0.1")
    assert (history()[0]["teacher_kl"], history()[0]["kl"], history()[0]["grad_norm"]) == (0, 0, 0)


@pytest.mark.filterwarnings("ignore:.*general path")
def test_a_run_says_so_if_it_cannot_replay_its_routing(fit, capsys):
    from tests.models.every_type import build

    model = build("jamba")
    model.resize_token_embeddings(tiny.BYTE_VOCAB)
    assert "routing_mismatch" not in fit(policy_model=model, max_steps=1).metrics[0]
    assert "Routing is not replayed, as this JambaForCausalLM takes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "is_reweighed", "expected"),
    [
        ({}, False, [1, 1, 1]),
        ({}, True, [0.1, 1.5, 2]),
        ({"old_logprobs": "trainer"}, False, [0.1, 1.5, 2]),
        ({"old_logprobs": "trainer", "importance_mask": [0.5, 4]}, False, [0, 1.5, 3]),
        ({"importance_mask": [0.5, 2]}, False, [0, 1, 0]),  # the ratio itself has the weight
    ],
)
def test_the_weights_of_three_tokens(options, is_reweighed, expected):
    out, ratios = Rollouts.from_tokens([[1]], [[1, 2, 3]]), torch.tensor([[0.1, 1.5, 3]])
    found = importance(ImportanceOptions(**options), out, ratios.log(), is_reweighed=is_reweighed)
    torch.testing.assert_close(found.weights * torch.ones(1, 3), torch.tensor([expected]).float())


def test_the_share_that_the_mask_leaves_out_is_logged(train, recipe, scored):
    keys = ["presence_penalty=-3", "importance_mask=[0.8,1.25]", "ppo_batch_size=null"]
    train(recipe, *keys, "max_steps=1", "ppo_epochs=1")
    out = scored[-1][0]
    ratios = (out.logprobs - out.sampling_logprobs).exp()[out.response_mask]
    share = ((ratios < 0.8) | (ratios > 1.25)).float().mean().item()
    assert 0 < history()[0]["importance_masked"] == pytest.approx(share)


@pytest.mark.parametrize("value", [[2, 0.5], [0.5], [1.5, 2], [-1, 2], 0.5])
def test_a_bad_importance_mask_is_refused_by_name(value):
    with pytest.raises((InputError, TypeError), match="importance_mask"):
        ImportanceOptions(importance_mask=value)
