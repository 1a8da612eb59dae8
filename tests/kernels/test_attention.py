from functools import partial

import pytest
import torch

from rollout.kernels import prompt_cpu, ragged, tiles
from rollout.kernels.attention import AttentionSpec, causal_attention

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
    return torch.einsum("hs,hsd->hd", scores.softmax(-1), v.double()).float()


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("queries", [1, 4, 11])
def test_causal_attention_on_the_last_positions(spec, queries, monkeypatch):
    monkeypatch.setattr("rollout.kernels.attention.QUERY_BLOCK", 3)
    q, k, v = torch.randn(6, 11, 8), torch.randn(2, 11, 8), torch.randn(2, 11, 8)
    expected = [by_definition(spec, q[:, i], k[:, : i + 1], v[:, : i + 1]) for i in range(11)]
    out = causal_attention(spec, q[:, -queries:], k, v)
    torch.testing.assert_close(out, torch.stack(expected[-queries:]), atol=2e-5, rtol=0)


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("kernel", [ragged.ragged_attention, ragged.gathered_attention])
@pytest.mark.parametrize(("h", "kv"), [(6, 2), (2, 2)])
def test_ragged_attention_reads_only_each_rows_slots(spec, kernel, h, kv, monkeypatch):
    monkeypatch.setattr(ragged, "GATHERED_TOKENS", 80)
    lengths = torch.tensor([1, 2, 3, 4, 5, 37])
    slots = torch.randperm(100)[: lengths.sum()]
    keys, values = torch.full((2, kv, 100, 8), torch.nan)
    keys[:, slots], values[:, slots] = torch.randn(2, kv, len(slots), 8)
    q, ends = torch.randn(len(lengths), h, 8), lengths.cumsum(0)
    out = kernel(spec, q, keys, values, ragged.SlotTable(slots, ends - lengths, ends, 37))
    for row, own in enumerate(slots.split(lengths.tolist())):
        expected = by_definition(spec, q[row], keys[:, own], values[:, own])
        torch.testing.assert_close(out[row], expected, atol=2e-5, rtol=0)


PROMPT_KERNELS = [
    ragged.gathered_prompt_attention,
    *(partial(prompt_cpu.in_place_attention, tile=tile) for tile in tiles.TILES.values()),
]


@pytest.mark.parametrize("spec", [*SPECS, AttentionSpec(0, 0.3, window=150)])
@pytest.mark.parametrize("kernel", PROMPT_KERNELS)
@pytest.mark.parametrize(("h", "kv", "c", "s"), [(6, 2, 1, 1), (2, 2, 7, 9), (3, 1, 310, 333)])
def test_prompt_attention_reads_only_the_rows_slots(spec, kernel, h, kv, c, s):
    slots = torch.randperm(400)[:s]
    keys, values = torch.full((2, kv, 400, 8), torch.nan)
    keys[:, slots], values[:, slots] = torch.randn(2, kv, s, 8)
    q = torch.randn(h, c, 8).transpose(0, 1)
    seen = [slots[: s - c + i + 1] for i in range(c)]
    expected = [by_definition(spec, q[i], keys[:, x], values[:, x]) for i, x in enumerate(seen)]
    out = kernel(spec, q, keys, values, slots)
    torch.testing.assert_close(out, torch.stack(expected), atol=2e-5, rtol=0)
