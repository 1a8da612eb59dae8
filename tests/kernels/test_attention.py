from functools import partial

import pytest
import torch

from rollout.kernels.block_table import BlockTable
from rollout.kernels.cpu.jit import many_queries, tiles
from rollout.kernels.cpu.jit import paged_attention as cpu_kernel
from rollout.kernels.paged_attention import paged_attention
from rollout.kernels.reference import paged_attention as reference
from rollout.kernels.reference.attention import causal_attention
from rollout.models.attention import AttentionSpec

SPECS = [
    AttentionSpec(0, 0.3),
    AttentionSpec(0, 0.3, window=1),
    AttentionSpec(0, 0.3, window=6, softcap=1.5),
    AttentionSpec(0, 9.0),  # scores so far apart that most weights underflow
]


def by_definition(spec, q, k, v):
    """One query ``[h, d]``, at the last position of ``k, v [kv, s, d]``."""
    k, v = (x[:, -(spec.window or 0) :].repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    scores = torch.einsum("hd,hsd->hs", q.double(), k.double()) * spec.scale
    if spec.softcap:
        scores = (scores / spec.softcap).tanh() * spec.softcap
    sinks = torch.full((len(q),), -torch.inf) if spec.sinks is None else spec.sinks
    weights = torch.cat([scores, sinks[:, None]], dim=1).softmax(-1)[:, :-1]
    return torch.einsum("hs,hsd->hd", weights, v.double()).float()


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("queries", [1, 4, 11])
def test_causal_attention_on_the_last_positions(spec, queries, monkeypatch):
    monkeypatch.setattr("rollout.kernels.reference.attention.QUERY_CHUNK", 3)
    q, k, v = torch.randn(6, 11, 8), torch.randn(2, 11, 8), torch.randn(2, 11, 8)
    expected = [by_definition(spec, q[:, i], k[:, : i + 1], v[:, : i + 1]) for i in range(11)]
    out = causal_attention(spec, q[:, -queries:], k, v)
    torch.testing.assert_close(out, torch.stack(expected[-queries:]), atol=2e-5, rtol=0)


@pytest.mark.parametrize("window", [None, 2, 6])
@pytest.mark.parametrize("queries", [4, 7, 11])
def test_causal_attention_with_sinks_and_its_gradients(window, queries, monkeypatch):
    monkeypatch.setattr("rollout.kernels.reference.attention.QUERY_CHUNK", 3)
    inputs = [
        torch.randn(*x, requires_grad=True) for x in ((6, 11, 8), (2, 11, 8), (2, 11, 8), (6,))
    ]
    q, k, v, sinks = inputs
    spec, direction = AttentionSpec(0, 0.3, window, sinks=sinks), torch.randn(queries, 6, 8)
    rows = [by_definition(spec, q[:, i], k[:, : i + 1], v[:, : i + 1]) for i in range(11)]
    out, expected = causal_attention(spec, q[:, -queries:], k, v), torch.stack(rows[-queries:])
    torch.testing.assert_close(out, expected, atol=2e-5, rtol=0)
    gradients = [torch.autograd.grad(x, inputs, direction) for x in (out, expected)]
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=0)


def test_a_sink_is_not_rounded_to_bf16():
    q, k = torch.zeros(2, 1, 1, 8, dtype=torch.bfloat16)
    spec = AttentionSpec(0, 0.3, sinks=torch.tensor([64.25 * 0.3]))  # bf16 has 64 and 64.5
    out = causal_attention(spec, q, k, k + 1)[0, 0, :1].float()
    torch.testing.assert_close(out, (-spec.sinks).sigmoid(), atol=0, rtol=2**-7)


def rows_in_a_pool(h, kv, dtype, d=8):
    """Decoding rows, rows that share prefixes at two depths, a drafted row and two prompts."""
    free = iter(torch.randperm(1200).tolist())

    def new(count):
        return [next(free) for _ in range(count)]

    common, deeper = new(110), new(20)
    rows = [(new(length), 1) for length in (1, 2, 3, 5, 37)]
    rows += [(common + deeper * (i < 4) + new(i + 1), 1) for i in range(19)]
    rows += [(common + new(9), 4), (new(9), 7), (common[:23] + new(310), 310), (common, 1)]
    keys, values = torch.full((2, kv, 1200, d), torch.nan, dtype=dtype)
    used = sorted({slot for slots, _ in rows for slot in slots})
    keys[:, used], values[:, used] = torch.randn(2, kv, len(used), d, dtype=dtype)
    contexts, counts = [torch.tensor(slots) for slots, _ in rows], [count for _, count in rows]
    seen = [x[: len(x) - i] for x, n in zip(contexts, counts, strict=True) for i in range(n)[::-1]]
    q = torch.randn(h, sum(counts), d, dtype=dtype).transpose(0, 1)
    return q, keys, values, BlockTable.build(contexts, counts, torch.device("cpu")), seen


def in_place(tile, spec, q, keys, values, table):
    attention = cpu_kernel.PagedAttention(table, q.shape[1], len(keys), q.shape[2], q.dtype, tile)
    return attention(spec, q.transpose(0, 1), keys, values)


def chosen(spec, q, keys, values, table):
    return paged_attention(spec, q.transpose(0, 1), keys, values, table)


KERNELS = [
    reference.paged_attention,
    *(
        partial(in_place, tile)
        for tile in (*many_queries.TILES.values(), tiles.PORTABLE_TILE, None)
    ),
]


@pytest.mark.parametrize("spec", [*SPECS, AttentionSpec(0, 0.3, window=100)])
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("h", "kv"), [(6, 2), (2, 2), (17, 1)])
def test_each_token_reads_only_its_own_slots(spec, kernel, h, kv, monkeypatch):
    monkeypatch.setattr(reference, "GATHERED_TOKENS", 800)
    q, keys, values, table, seen = rows_in_a_pool(h, kv, torch.float32)
    expected = [by_definition(spec, q[i], keys[:, x], values[:, x]) for i, x in enumerate(seen)]
    out = kernel(spec, q, keys, values, table)
    torch.testing.assert_close(out, torch.stack(expected), atol=2e-5, rtol=0)


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("d", [8, 9])  # some processors multiply the features in pairs
def test_bf16_is_rounded_once(spec, d):
    q, keys, values, table, seen = rows_in_a_pool(6, 2, torch.bfloat16, d)
    expected = [by_definition(spec, q[i], keys[:, x], values[:, x]) for i, x in enumerate(seen)]
    out = chosen(spec, q, keys, values, table)
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(out.float(), torch.stack(expected), atol=2e-5, rtol=2**-8)


@pytest.mark.parametrize("d", [2, 9, 10, 12, 72])
def test_a_head_size_that_fills_no_vector_or_more_than_the_registers(d):
    q, keys, values, table, _ = rows_in_a_pool(6, 2, torch.float32, d=d)
    out, twin = (f(SPECS[0], q, keys, values, table) for f in (chosen, KERNELS[0]))
    torch.testing.assert_close(out, twin, atol=2e-5, rtol=0)


def test_a_nan_in_a_key_comes_through():
    q, keys, values, table, seen = rows_in_a_pool(6, 2, torch.float32)
    keys[:, [seen[4][9], seen[5][9]]] = torch.nan
    out = chosen(SPECS[0], q, keys, values, table)
    assert out[:4].isfinite().all()
    assert out[4:24].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_new_keys_go_to_their_slots_and_no_others(dtype):
    pools, new = torch.randn(2, 3, 20, 8, dtype=dtype), torch.randn(2, 5, 3, 16, dtype=dtype)
    slots, expected = torch.tensor([7, 0, 19, 3, 4]), pools.clone()
    expected[:, :, slots] = new = new[..., ::2].transpose(1, 2)
    table = BlockTable.build([slots[:2], slots[2:]], [2, 3], torch.device("cpu"))
    paged_attention(SPECS[0], torch.randn(6, 5, 8, dtype=dtype), *pools, table, *new)
    assert torch.equal(pools, expected)
