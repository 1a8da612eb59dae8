"""A user's own DDP model, on two real processes."""

import pytest
import torch
from torch.distributed._composable import replicate
from torch.nn.parallel import DistributedDataParallel

import rollout
from rollout.distributed.ranks import Ranks, all_gather
from tests import oracle, tiny
from tests.distributed import launch

PROMPTS = tiny.prompts(9, 2, 5)


def rank_main(rank, library):
    plain, model = tiny.llama(library), DistributedDataParallel(tiny.llama(library))

    torch.manual_seed(0)
    own = rollout.generate(model, PROMPTS, max_new_tokens=9).completions
    first, second = all_gather(own, Ranks.of(torch.distributed.group.WORLD))
    assert first != second, "ranks that share a global seed must not share samples"

    if rank == 0:  # no collective, or this would hang
        oracle.assert_matches(plain, PROMPTS, rollout.generate(model, PROMPTS, max_new_tokens=30))

    out = rollout.generate(model, PROMPTS, max_new_tokens=[3, 8, 5], seed=0)
    rows = zip(PROMPTS, out.completions, strict=True)
    (sum(oracle.logprobs(plain, *row).sum() for row in rows) / 2).backward()
    for shares in ([[0], [1, 2]], [[0, 1, 2], []]):
        model.zero_grad()
        rollout.score(model, out[shares[rank]]).sum().backward()
        oracle.assert_same_gradients(model, plain)

    model.zero_grad()
    rollout.score(model, out[[[0], [1, 2]][rank]], batch_invariant=True).sum().backward()
    oracle.assert_same_gradients(model, plain)

    alone, critic = tiny.scalar("token"), DistributedDataParallel(tiny.scalar("token"))
    (rollout.values(alone, out).sum() / 2).backward()
    rollout.values(critic, out[[[0, 1, 2], []][rank]]).sum().backward()
    oracle.assert_same_gradients(critic, alone)

    with pytest.raises(ValueError, match="replicate"):
        rollout.Engine(replicate(tiny.llama(library)))


def test_ddp_generates_without_collectives_and_reduces_gradients(model, library):
    launch.in_group(2, rank_main, library)
