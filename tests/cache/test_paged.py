import random

import torch

import rollout
from rollout.cache.branch import Branch
from rollout.cache.paged import PagedCache
from rollout.cache.prefix_tree import Need, PrefixTree
from tests import oracle, tiny


def test_samples_and_common_prefixes_are_prefilled_and_stored_once(model):
    prompts = [[1] * 40 + ending for ending in ([2, 3], [4, 5, 6], [4, 7])]
    batches = []

    def look(rows, logits):
        batches.append(len(rows))
        return logits

    distinct = 40 + 2 + 3 + 1
    out = rollout.generate(
        model,
        prompts,
        max_new_tokens=3,
        n=4,
        layout="packed",
        max_cache_tokens=distinct + 12 * 2,
        logits_processors=[look],
    )
    assert out.stats.prefilled == distinct
    assert batches == [12, 12, 12]
    oracle.assert_matches(model, prompts, out)


def test_a_waiting_prompt_joins_as_soon_as_a_row_leaves(llama):
    batches = []

    def look(rows, logits):
        batches.append([row.index for row in rows])
        return logits

    options = {"max_new_tokens": [4, 1, 2], "max_batch_size": 2, "logits_processors": [look]}
    rollout.generate(llama, tiny.prompts(3, 3, 3), layout="packed", **options)
    assert batches == [[0, 1], [0, 2], [0, 2], [0]]


def test_a_slot_never_serves_two_different_prefixes():
    rng, tree, live, content = random.Random(0), PrefixTree(30), [], {}
    for step in range(3000):
        prompt = [rng.randrange(2) for _ in range(rng.randint(1, 6))]
        total = len(prompt) + rng.randrange(4)
        need = Need(prompt, total, len(prompt) - rng.randrange(2))
        if tree.cost(need) > tree.available:
            assert live
            tree.release(live.pop(rng.randrange(len(live)))[0], computed=tree.capacity)
            continue
        held = tree.reserve(need)
        wanted = [prompt[: i + 1] if i < len(prompt) else step for i in range(total)]
        content |= dict(zip(held.slots[held.reused :], wanted[held.reused :], strict=True))
        live.append((held, wanted))
        for other, expected in live:
            assert [content[slot] for slot in other.slots] == expected
    assert set(content) == set(range(30))


def test_a_kept_row_is_not_hung_under_a_prefill_that_may_be_aborted():
    cache = PagedCache(999, torch.device("cpu"))
    ended, reading = Branch([1, 2], [], 9), Branch([1, 2, 3, 9], [], 9)
    assert cache.admit([ended], None)
    ended.cached, ended.completion[:] = 2, [3, 4, 5]
    assert cache.admit([reading], None)
    cache.keep(ended)
    cache.release(ended)
    cache.release(reading)
    assert cache.tree.has([1, 2])
    assert len(cache.tree.slots_in_tree()) == 2


def test_forgetting_a_history_leaves_what_another_shares():
    cache = PagedCache(999, torch.device("cpu"))
    for completion in ([3, 4, 5], [3, 6, 7]):
        branch = Branch([1, 2], [], 9)
        assert cache.admit([branch], None)
        branch.cached, branch.completion[:] = 2, completion
        cache.keep(branch)
        cache.release(branch)
    cache.forget([1, 2, 3, 4, 5])
    assert (cache.tree.has([1, 2, 3, 4]), cache.tree.has([1, 2, 3, 6])) == (False, True)
    cache.forget([1, 2, 3, 6, 7])
    assert cache.tree.empty == cache.tree.capacity
