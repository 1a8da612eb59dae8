"""``score`` on flash attention, with a plain stand-in for the call, and the choice of backend."""

import copy
from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen

import rollout
from rollout.kernels.cuda import flash
from tests import oracle, tiny
from tests.engine.cases import count_tokens

PROMPTS = [[5] * 9 + [1], [5] * 9 + [2, 3], [4]]


def plain_varlen(q, k, v, q_edges, k_edges, most_q, most_k, *, scale, window_size, enable_gqa):
    """What ``varlen_attn`` documents. The mask is aligned at the last query and the last key."""
    assert q_edges.dtype == k_edges.dtype == torch.int32
    assert (most_q, most_k) == (q_edges.diff().max(), k_edges.diff().max())
    assert (q_edges[-1], k_edges[-1]) == (len(q), len(k))
    parts, (left, right) = [], window_size
    for (a, b), (c, d) in zip(pairwise(q_edges), pairwise(k_edges), strict=True):
        behind = torch.arange(d - c)[a - b :, None] - torch.arange(d - c)
        mask = (behind >= -right) & ((behind <= left) | (left < 0))
        own = (x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d]))
        out = F.scaled_dot_product_attention(*own, mask, scale=scale, enable_gqa=enable_gqa)
        parts.append(out.transpose(0, 1))
    return torch.cat(parts)


@pytest.fixture
def calls(fresh_checks, monkeypatch):
    """The number of queries in each flash call. fp32 takes it too, for a tight tolerance."""
    found = []

    def stand_in(q, *args, enable_gqa=False, **options):
        found.append(len(q))
        return plain_varlen(q, *args, enable_gqa=enable_gqa, **options)

    monkeypatch.setattr(flash, "is_offered", lambda device: True)
    monkeypatch.setattr(flash, "suits", lambda spec, q: spec.softcap is None)
    monkeypatch.setattr(varlen, "varlen_attn", stand_in)
    monkeypatch.setattr(flash, "_takes_grouped_heads", lambda: True)
    return found


def assert_scores_as_the_oracle(model, prompts, n):
    out, expected = rollout.generate(model, prompts, max_new_tokens=8, n=n), copy.deepcopy(model)
    weights = torch.randn(out.logprobs.shape)
    found = rollout.score(model, out)
    rows = [oracle.logprobs(expected, prompts[i // n], x) for i, x in enumerate(out.completions)]
    torch.testing.assert_close(found, torch.stack(rows), atol=oracle.TOLERANCE, rtol=0)
    for logprobs in (found, torch.stack(rows)):
        (logprobs * weights).sum().backward()
    oracle.assert_same_gradients(model, expected)
    return out


@pytest.mark.parametrize("takes_grouped_heads", [True, False], ids=["torch 2.12", "torch 2.11"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "torchtune", "checkpointed"])
def test_logprobs_and_gradients_are_the_oracles(family, takes_grouped_heads, calls, monkeypatch):
    monkeypatch.setattr(flash, "_takes_grouped_heads", lambda: takes_grouped_heads)
    if family == "qwen3":
        model = tiny.hf(family, **tiny.SETTINGS[family])
    else:
        model = tiny.llama("torchtune" if family == "torchtune" else "transformers")
    if family == "checkpointed":
        model.activation_checkpointing_enable()
        model.train()
    out = assert_scores_as_the_oracle(model, PROMPTS, n=3)
    calls.clear()
    rollout.score(model, out)
    assert len(calls) == 2  # one per layer
    assert calls[0] <= 9 + 1 + 2 + 1 + 9 * 7  # each prompt token stands once


def test_a_small_common_prefix_is_not_worth_sharing(llama, calls):
    prompts = [[1, *each] for each in tiny.prompts(20, 30)]
    out = assert_scores_as_the_oracle(llama, prompts, n=1)
    forwards = count_tokens(llama)
    rollout.score(llama, out)
    assert forwards[0] == 21 + 31 + 2 * 7


def test_a_soft_cap_takes_the_masked_path(calls):
    model = tiny.hf("gemma2", attention="eager", **tiny.SETTINGS["gemma2"])
    assert_scores_as_the_oracle(model, PROMPTS, n=2)
    assert calls == []


def test_a_flash_call_that_aligns_its_mask_otherwise_is_not_used(llama, calls, monkeypatch, caplog):
    def aligned_at_the_first_key(q, k, v, q_edges, k_edges, *most, **options):
        starts = zip(k_edges[:-1], q_edges.diff(), strict=True)
        first = torch.cat([torch.arange(start, start + count) for start, count in starts])
        return plain_varlen(q, k[first], v[first], q_edges, q_edges, most[0], most[0], **options)

    monkeypatch.setattr(varlen, "varlen_attn", aligned_at_the_first_key)
    assert_scores_as_the_oracle(llama, PROMPTS, n=2)
    (record,) = caplog.records
    assert "flash attention call failed its check" in record.message
    assert "not close" in record.message


@pytest.mark.parametrize("asked", [False, True])
def test_cudnn_is_off_in_both_passes_unless_the_caller_asks(as_gpu, asked, monkeypatch):
    monkeypatch.setattr("rollout.kernels.cuda.HAS_TRITON", False)
    model, seen, real = tiny.hf("mistral", sliding_window=5), [], F.scaled_dot_product_attention

    def watch(*args, **options):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return real(*args, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watch)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]) if asked else nullcontext():
        out = rollout.generate(model, tiny.prompts(100), max_new_tokens=3, layout="padded")
        logprobs, before_backward = rollout.score(model, out), len(seen)
        logprobs.sum().backward()
    assert len(seen) > before_backward
    assert set(seen) == {asked}
    assert torch.backends.cuda.cudnn_sdp_enabled()
