from collections import defaultdict

import pytest
import torch

import rollout
from rollout.cache.paged import PagedCache
from rollout.engine import budget, pipelining
from rollout.engine.live_model import LiveModel
from rollout.engine.options import EngineOptions
from rollout.engine.runner import ModelRunner
from rollout.kernels import device as devices
from tests import oracle, tiny

BYTES_PER_TOKEN = 2 * 2 * 16 * 4  # keys and values, layers, features, fp32


@pytest.mark.parametrize(("text", "expected"), [("1000000\n", 10**6), ("max\n", None)])
def test_a_containers_limit_counts_on_a_cpu(text, expected, tmp_path, monkeypatch):
    cpu, limit = torch.device("cpu"), tmp_path / "memory.max"
    monkeypatch.setattr(devices, "CONTAINER_LIMITS", [limit])
    whole_machine = devices.total_memory(cpu)
    limit.write_text(text)
    assert devices.total_memory(cpu) == (expected or whole_machine)


def test_a_gpus_cache_takes_half_of_what_the_graphs_and_the_caller_leave(llama, monkeypatch):
    monkeypatch.setattr(budget, "graph_bytes", lambda _, rows: (rows * BYTES_PER_TOKEN, 0))
    monkeypatch.setattr(budget, "free_memory", lambda device: 1000 * BYTES_PER_TOKEN)
    monkeypatch.setattr(budget, "total_memory", lambda device: 10**9)

    def cache_tokens(reserved=0, **options):
        model = LiveModel(llama, EngineOptions(**options))
        model.policy.device = torch.device("cuda")
        return budget.plan_budget(model, model.options, reserved * BYTES_PER_TOKEN).cache_tokens

    assert cache_tokens(max_batch_size=100) == 450
    assert cache_tokens(max_batch_size=200, reserved=400) == 200
    assert cache_tokens(max_batch_size=20, draft=llama, draft_tokens=4) == 200


def pools_around_a_pause(model, monkeypatch, *, tokens_left, **options):
    """Each cache's pool sizes in order, when a pause leaves memory for ``tokens_left`` tokens."""
    prompts, pools = tiny.prompts(9, 2, 5), defaultdict(list)
    attend = PagedCache.attend

    def watch(cache, *arguments):
        result = attend(cache, *arguments)
        pools[cache].append(cache.layers[0][0].shape[1])
        return result

    monkeypatch.setattr(PagedCache, "attend", watch)
    with rollout.Engine(model, **options).session() as session:
        session.add(prompts, max_new_tokens=20)
        session.step()
        with session.paused():
            memory = 4 * tokens_left * BYTES_PER_TOKEN  # a CPU's caches take a quarter
            monkeypatch.setattr(budget, "memory_to_plan_with", lambda *_: memory)
        while session.unfinished:
            session.step()
        oracle.assert_matches(model, prompts, session.take())
    return list(pools.values())


def test_the_cache_shrinks_if_a_pause_leaves_less_memory(llama, small_pages, monkeypatch):
    (pools,) = pools_around_a_pause(llama, monkeypatch, tokens_left=40)
    assert list(dict.fromkeys(pools)) == [16 + 3 * 19, 40]


def test_a_draft_models_cache_shrinks_with_the_policys(llama, small_pages, monkeypatch):
    by_cache = pools_around_a_pause(llama, monkeypatch, tokens_left=80, draft=llama)
    assert [pools[-1] for pools in by_cache] == [40, 40]


def test_stages_with_unequal_memory_schedule_alike(monkeypatch):
    """A stage whose cache starts smaller would evict a prompt that another stage reuses."""
    llama = tiny.llama(width=128)  # so that the cache, and not the result, fills the memory
    model = LiveModel(llama, EngineOptions(max_batch_size=3, max_cache_tokens=400))

    def set_spare_memory(tokens):
        total = model.policy.weight_bytes + tokens * budget.bytes_per_cached_token(model.policy)
        monkeypatch.setattr(budget, "total_memory", lambda device: total)

    def own_budget(spare_tokens):
        set_spare_memory(spare_tokens)
        return budget.plan_budget(model, model.options)

    def forward_sizes(spare_tokens):
        common = pipelining.common_budget(own_budget(spare_tokens), ranks=None)
        sizes = []

        def watch(runner, spans, *arguments):
            sizes.append(sum(map(len, spans)))
            return forward(runner, spans, *arguments)

        monkeypatch.setattr(ModelRunner, "forward", watch)
        monkeypatch.setattr("rollout.engine.session.plan_budget", lambda *_: common)
        prompts = tiny.prompts(*[20] * 8) * 2
        rollout.generate(llama, prompts, max_new_tokens=100, stop_tokens=range(40), seed=0)
        return sizes

    forward, budgets = ModelRunner.forward, [own_budget(440), own_budget(800)]
    monkeypatch.setattr(pipelining, "all_gather", lambda *_: budgets)
    assert forward_sizes(440) == forward_sizes(800)
