from types import SimpleNamespace

import pytest
import torch

import rollout
from rollout.distributed.ranks import ALONE
from rollout.kernels.cuda import flash
from rollout.scoring.passes import Passes, activation_bytes, key_copy_cost
from tests import tiny


def passes_of(out, rank=0, ranks=1, **limits):
    passes = Passes(SimpleNamespace(rank=rank, size=ranks), **limits)
    return [rows.tolist() for rows in passes.for_update(out, torch.arange(len(out)))]


def test_a_prompt_counts_once_a_pass_and_every_rank_makes_as_many_passes(llama):
    out = rollout.generate(llama, tiny.prompts(10, 40), max_new_tokens=5, n=3)
    assert passes_of(out, tokens=80) == [[0, 1, 2, 3, 4, 5]]
    assert passes_of(out, tokens=79) == [[0, 1, 2, 3, 4], [5]]
    assert passes_of(out, tokens=20) == [[0, 1], [2], [3], [4], [5]]
    assert passes_of(out, tokens=50, accumulation=2) == [[0, 1, 2], [3, 4], [5]]
    assert passes_of(out, 0, 2, tokens=25) == [[0, 1, 2], [], []]
    assert passes_of(out, 1, 2, tokens=25) == [[3], [4], [5]]


def test_each_rows_copy_of_a_shared_prompts_keys_counts(llama):
    out = rollout.generate(llama, tiny.prompts(40), max_new_tokens=5, n=3)
    assert passes_of(out, tokens=75, key_copy_cost=0.25) == [[0, 1, 2]]
    assert passes_of(out, tokens=74, key_copy_cost=0.25) == [[0, 1], [2]]


def test_keys_are_copied_only_for_flash_and_weigh_more_with_checkpointing(monkeypatch):
    model, cpu = tiny.hf("llama", num_hidden_layers=16), torch.device("cpu")
    assert key_copy_cost(model, cpu, is_checkpointed=False) == 0
    monkeypatch.setattr(flash, "is_offered", lambda device: True)
    plain, checkpointed = (key_copy_cost(model, cpu, is_checkpointed=x) for x in (False, True))
    assert 0 < plain < checkpointed < 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "mixtral", "torchtune"])
def test_a_tokens_activations_take_40_to_80_percent_of_their_estimate(family, dtype):
    """The estimate bounds them with a margin. Half of it, or twice, would fail."""
    if family == "torchtune":
        model = tiny.tune("llama3_2", intermediate_dim=128, num_layers=6)
    else:
        model = tiny.hf(family, intermediate_size=128, num_hidden_layers=6)
    out, saved = rollout.generate(model.to(dtype), tiny.prompts(120), max_new_tokens=1), {}

    def keep(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        logprobs = rollout.score(model, out)
    for weight in model.parameters():
        saved.pop(weight.data_ptr(), None)
    estimate = 120 * activation_bytes(model, scalar=False, is_checkpointed=False)
    assert logprobs.requires_grad
    assert 0.4 < sum(saved.values()) / estimate < 0.8


def test_the_rows_of_an_episode_count_their_common_start_once():
    start = list(range(40))
    out = rollout.Rollouts.from_tokens([start, [*start, 1, 7], [*start[:30], 9]], [[1, 2]] * 3)
    passes = Passes(ALONE, tokens=50)
    assert len(passes.for_update(out, torch.arange(3))) == 3
    out.prompt_index[:] = 0
    assert len(passes.for_update(out, torch.arange(3))) == 1
