import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("numba")
from rollout.kernels.cpu.jit.rowwise import (
    RMSNorm,
    SwiGLU,
    rms_norm,
    rotate_into,
    segment_sums,
    swiglu,
)
from rollout.kernels.reference import sampling as reference


def inputs(shape):
    """Contiguous, a slice of columns, and strided in every dimension."""
    wide = 4 * torch.randn(*shape[:-1], 2 * shape[-1])
    return wide[..., : shape[-1]].contiguous(), wide[..., shape[-1] :], wide[..., ::2]


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 7, 37), (1, 3, 5, 64), (300, 576)])
def test_each_kernel_equals_its_twin(shape):
    weight = torch.randn(shape[-1])
    for x, y in zip(inputs(shape), inputs(shape), strict=True):
        torch.testing.assert_close(rms_norm(x, weight, 0.1), F.rms_norm(x, shape[-1:], weight, 0.1))
        torch.testing.assert_close(swiglu(x, y), F.silu(x) * y)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 7, 37), (1, 3, 5, 64), (300, 576)])
def test_each_backward_kernel_equals_its_twins(shape):
    weight = torch.randn(shape[-1], requires_grad=True)
    for x, y, grad in zip(inputs(shape), inputs(shape), inputs(shape), strict=True):
        x, y = x.requires_grad_(), y.requires_grad_()
        for ours, twin, leaves in (
            (RMSNorm.apply(x, weight, 0.1), F.rms_norm(x, shape[-1:], weight, 0.1), (x, weight)),
            (SwiGLU.apply(x, y), F.silu(x) * y, (x, y)),
        ):
            found, wanted = (torch.autograd.grad(z, leaves, grad) for z in (ours, twin))
            torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("t", "h", "d"), [(1, 1, 2), (7, 3, 10), (300, 9, 64)])
def test_rotate_equals_its_twin(t, h, d):
    cos, sin = torch.randn(2, 1, t, d)
    for x in inputs((1, t, h * d)):
        heads = x.unflatten(2, (h, d)).transpose(1, 2)
        turned = torch.cat([-heads[..., d // 2 :], heads[..., : d // 2]], -1)
        out = torch.empty(t, h * d)
        rotate_into(x[0].contiguous().numpy(), cos[0].numpy(), sin[0].numpy(), False, out.numpy())
        expected = (heads * cos + turned * sin).transpose(1, 2).reshape(t, -1)
        torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("v", [3, 256, 1000])
@pytest.mark.parametrize("temperature", [1e-30, 0.7, 1e30])
def test_the_samplers_sums_equal_their_twins(v, temperature):
    for scores in inputs((5, v)):
        scores[1, 1:] = scores[2, : v // 2] = -torch.inf
        arguments = scores, scores.amax(-1, keepdim=True), temperature, 256
        sums, weighted_logs = segment_sums(*arguments)
        twin_sums, twin_logs = reference.segment_sums(*arguments)
        torch.testing.assert_close(sums, twin_sums, atol=1e-37, rtol=1e-5)
        torch.testing.assert_close(weighted_logs, twin_logs)
        assert not sums[1, 1:].any()


def test_extremes_and_nan_come_through():
    x = torch.tensor([[-1e4, -90, 0, 90, 1e4] * 8, [torch.nan, 1, 2, 3, 4] * 8, [0.0] * 40])
    ones = torch.ones(40)
    torch.testing.assert_close(swiglu(x, x), F.silu(x) * x, equal_nan=True)
    torch.testing.assert_close(
        rms_norm(x, ones, 1e-6), F.rms_norm(x, [40], ones, 1e-6), equal_nan=True
    )


def test_loading_the_kernels_leaves_torchs_thread_count_alone():
    code = "import torch; torch.set_num_threads(1); import rollout.kernels.cpu.jit.rowwise; "
    subprocess.run([sys.executable, "-c", code + "assert torch.get_num_threads() == 1"], check=True)
