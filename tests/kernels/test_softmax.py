import pytest
import torch

from rollout.kernels.softmax import chosen_logprobs


@pytest.mark.parametrize("temperature", [1, 0.6])
def test_it_equals_its_twin_in_fp64_over_a_large_vocabulary(temperature):
    logits, tokens = (3 * torch.randn(8, 150_000)).requires_grad_(), torch.arange(8)
    logprobs = (logits.double() / temperature).log_softmax(1)
    twin = torch.stack([logprobs[range(8), tokens], -(logprobs.exp() * logprobs).sum(1)], dim=1)
    ours, weights = chosen_logprobs(logits, tokens, temperature, True), torch.randn(8, 2)
    torch.testing.assert_close(ours.double(), twin, atol=5e-6, rtol=0)
    found, wanted = (torch.autograd.grad((x * weights).sum(), logits) for x in (ours, twin))
    torch.testing.assert_close(found, wanted, atol=5e-6, rtol=0)
