"""The loop across three stages."""

import copy
from functools import partial

import torch
import torch.distributed as dist

import rollout
from rollout.cache.paged import PagedCache
from rollout.distributed.pipeline import StageLink
from rollout.distributed.ranks import Ranks
from rollout.engine.options import EngineOptions, Options
from rollout.engine.snapshot import collect
from rollout.models.stages import Stage
from rollout.offline.generation import generate_on_ranks
from tests import oracle, tiny
from tests.distributed import launch

PROMPTS = tiny.prompts(9, 2, 5, 30, 1, 7)
OPTIONS = {"max_new_tokens": 12, "n": 2, "stop_tokens": list(range(9)), "seed": 0}


def on_stage(rank):
    model, stage = tiny.hf("llama", num_hidden_layers=3), Stage(rank, 3)
    stage.cut_layers(part := copy.deepcopy(model))
    caches, order, attend, recv = {}, [], PagedCache.attend, dist.recv

    def watched_attend(cache, spec, *qkv):
        caches.setdefault(cache, set()).add(spec.layer)
        order.append("forward")
        return attend(cache, spec, *qkv)

    PagedCache.attend = watched_attend
    dist.recv = lambda *args, **kwargs: order.append("wait") or recv(*args, **kwargs)
    results = []
    # A message that the first call left behind would spoil the second.
    for engine in (EngineOptions(), EngineOptions(batch_invariant=True)):
        link = StageLink(Ranks.of(dist.group.WORLD), stages=3)
        session = rollout.Session(part, None, engine, link=link)
        updates = generate_on_ranks(
            partial(session.stream, with_events=False),
            session.stats,
            session.checker.check(PROMPTS, Options(**OPTIONS)),
            link,
        )
        rows = sorted((row for update in updates for row in update.finished), key=lambda x: x.id)
        out = collect(rows, rows[0].form, "cpu")
        oracle.assert_matches(model, PROMPTS, out)
        results.append(out)
    assert list(caches.values()) == [{rank}] * 6
    assert not any(cache.layers for cache in caches)
    assert rank or order[:4] == ["forward"] * 3 + ["wait"], "the micro-batches must overlap"
    plain, invariant = results
    assert torch.equal(plain.tokens, rollout.generate(model, PROMPTS, **OPTIONS).tokens)
    in_one_process = rollout.generate(model, PROMPTS, batch_invariant=True, **OPTIONS)
    assert torch.equal(invariant.tokens, in_one_process.tokens)
    assert torch.equal(invariant.logprobs, in_one_process.logprobs)


def test_every_stage_gets_the_result_and_holds_only_its_own_cache_until_the_end():
    launch.in_group(3, on_stage)
