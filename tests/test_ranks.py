"""Two real processes, on gloo."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable import replicate
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import rollout
from tests import oracle, tiny

PROMPTS = tiny.prompts(9, 2, 5)


def everyones(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def rank_main(rank, rendezvous, library):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{rendezvous}", timedelta(seconds=120), world_size=2, rank=rank
    )
    plain, model = tiny.llama(library), DistributedDataParallel(tiny.llama(library))

    torch.manual_seed(0)
    first, second = everyones(rollout.generate(model, PROMPTS, max_new_tokens=9).completions)
    assert first != second, "ranks that share a global seed must not share samples"

    if rank == 0:  # no collective, or this would hang
        oracle.assert_matches(plain, PROMPTS, rollout.generate(model, PROMPTS, max_new_tokens=30))

    out = rollout.generate(model, PROMPTS, max_new_tokens=[3, 8, 5], seed=0)
    rows = zip(PROMPTS, out.completions, strict=True)
    (sum(oracle.logprobs(plain, *row).sum() for row in rows) / 2).backward()
    for shares in ([[0], [1, 2]], [[0, 1, 2], []]):
        model.zero_grad()
        rollout.score(model, out[shares[rank]]).sum().backward()
        for ours, expected in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, expected.grad, atol=1e-4, rtol=1e-4)

    alone, critic = tiny.scalar("token"), DistributedDataParallel(tiny.scalar("token"))
    (rollout.values(alone, out).sum() / 2).backward()
    rollout.values(critic, out[[[0, 1, 2], []][rank]]).sum().backward()
    for ours, expected in zip(critic.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, expected.grad, atol=1e-4, rtol=1e-4)

    with pytest.raises(ValueError, match="sharded"):
        rollout.Engine(fully_shard(tiny.llama(library), mesh=dist.init_device_mesh("cpu", (2,))))
    with pytest.raises(ValueError, match="replicate"):
        rollout.Engine(replicate(tiny.llama(library)))
    dist.destroy_process_group()


def test_ddp_generates_without_collectives_and_reduces_gradients(model, library, tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path / "rendezvous", library), nprocs=2)
