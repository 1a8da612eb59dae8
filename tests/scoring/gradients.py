"""The model's own logprobs on a padded batch, and their gradients."""

import torch

import rollout
from tests import tiny


def gradients(model, loss):
    return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


def grouped(model, **options):
    """Groups whose prompts share a start, one that is a prefix of another, and a lone one."""
    start, (a, b, lone) = tiny.prompts(14, seed=1)[0], tiny.prompts(3, 6, 4, seed=2)
    prompts = [start + a, lone, start + b, start]
    out = rollout.generate(
        model, prompts, max_new_tokens=[9, 1, 4, 12], n=3, top_k=2, seed=0, **options
    )
    return out[[7, 0, 3, 11, 1, 2, 9, 6, 10, 8, 0]]  # out of order, with one row twice


def padded_forward(model, out):
    """``[b, r, outputs]``: the model's own, before each slot of the responses."""
    if hasattr(model, "config"):
        inputs = {"attention_mask": out.attention_mask.long(), "position_ids": out.position_ids}
        outputs = model(input_ids=out.tokens, **inputs).logits
    else:
        outputs = model(out.tokens, mask=out.causal_mask(), input_pos=out.position_ids)
    return outputs[:, out.prompt_length - 1 : -1].float()


def padded_logprobs(model, out):
    logprobs = (padded_forward(model, out) / out.temperature).log_softmax(-1)
    return logprobs.gather(2, out.responses[..., None])[..., 0] * out.response_mask


def assert_same_with_gradients(model, ours, expected):
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)
    weights = torch.randn(ours.shape)
    pairs = zip(*(gradients(model, (x * weights).sum()) for x in (ours, expected)), strict=True)
    for found, wanted in pairs:
        assert (found - wanted).norm() <= 1e-4 * wanted.norm() + 1e-5
