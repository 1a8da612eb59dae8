import contextlib

import pytest
import torch

import rollout
from tests import tiny


@pytest.mark.parametrize("has_numba", [True, False])
@pytest.mark.parametrize("precision", ["bf16", "fp16", "autocast"])
def test_logits_are_not_rounded_to_half_precision(precision, has_numba, monkeypatch):
    """These logits lie near 512, where half precision has steps of 0.5 or more."""
    if not has_numba:
        monkeypatch.setattr("rollout.kernels.cpu.HAS_NUMBA", False)
    model, small_part = tiny.fixed_logits([512.0] * 8), torch.arange(8) / 32
    model.lm_head.weight.data[:, 0] = small_part
    model.model.norm.register_forward_hook(lambda _, __, out: torch.ones_like(out))
    context = torch.autocast("cpu", torch.bfloat16)
    if precision != "autocast":
        context = contextlib.nullcontext()
        tiny.in_dtype(model, torch.bfloat16 if precision == "bf16" else torch.float16)
    with context:
        out = rollout.generate(model, [[1, 2]], max_new_tokens=6, n=5, seed=0)
        scored = rollout.score(model, out)
    expected = small_part.log_softmax(0)[out.responses]
    torch.testing.assert_close(out.logprobs, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(scored, expected, atol=1e-5, rtol=0)
