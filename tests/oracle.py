"""The truth for every decoding path: the user's own model, on one unpadded sequence, uncached."""

import copy

import torch

import rollout
from tests import tiny

TOLERANCE = 2e-4


def logits(model, ids):
    """``[s, v]``."""
    tokens = torch.tensor([ids], device=next(model.parameters()).device)
    if hasattr(model, "config"):
        return model(input_ids=tokens, use_cache=False).logits[0].float()
    return model(tokens)[0].float()


def final_value(model, ids):
    """The one output of a value or reward model at the last of ``ids``."""
    return logits(model, ids).flatten()[-1]


def distributions(model, prompt, completion, temperature=1.0):
    """``[len(completion), v]``: the log-distribution before each token of the completion."""
    return (logits(model, prompt + completion[:-1])[len(prompt) - 1 :] / temperature).log_softmax(
        -1
    )


def logprobs(model, prompt, completion, temperature=1.0):
    return distributions(model, prompt, completion, temperature)[range(len(completion)), completion]


@torch.no_grad()
def greedy(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(logits(model, ids)[-1].argmax()))
    return ids[len(prompt) :]


@torch.no_grad()
def worst_error(model, prompts, out):
    n = len(out) // len(prompts)
    return max(
        (out.logprobs[i, : len(ids)] - logprobs(model, prompts[i // n], ids, out.temperature))
        .abs()
        .max()
        .item()
        for i, ids in enumerate(out.completions)
    )


@torch.no_grad()
def assert_matches(model, prompts, out):
    """Every row holds its own prompt, and the logprobs and entropy that ``model`` gives it."""
    assert len(out) > 0
    n, close = len(out) // len(prompts), {"atol": TOLERANCE / min(out.temperature, 1), "rtol": 0}
    for i, completion in enumerate(out.completions):
        prompt, sampled = prompts[i // n], out.response_mask[i]
        assert out.prompt_index[i] == i // n
        assert out.tokens[i][out.attention_mask[i]].tolist() == prompt + completion
        expected = distributions(model, prompt, completion, out.temperature)
        own = sampled[: len(completion)].to(expected.device)  # all but an environment's replies
        chosen, expected = expected[range(len(completion)), completion][own], expected[own]
        torch.testing.assert_close(out.logprobs[i][sampled], chosen, **close)
        torch.testing.assert_close(
            out.entropy[i][sampled], torch.special.entr(expected.exp()).sum(-1), **close
        )
    for field in (out.logprobs, out.sampling_logprobs, out.entropy):
        assert field.dtype == torch.float32
        assert field.isfinite().all()
        assert not field[~out.response_mask].any()


@torch.no_grad()
def assert_half_precision_holds(exact, dtype, layout):
    """In ``dtype``, the engine is as close to the fp32 model as the model's own forward is."""
    half, prompts = copy.deepcopy(exact), tiny.prompts(40, 2, 1, 17)
    for weight, rounded in zip(exact.parameters(), half.parameters(), strict=True):
        rounded.data = rounded.data.to(dtype)
        weight.data = rounded.data.float()
    out = rollout.generate(half, prompts, max_new_tokens=[64, 40, 64, 9], n=4, layout=layout)
    rows = [(prompts[i // 4], ids) for i, ids in enumerate(out.completions)]
    truth, own = (torch.cat([logprobs(model, *row) for row in rows]) for model in (exact, half))
    for field in (out.logprobs, out.sampling_logprobs, out.entropy):
        assert field.isfinite().all()
    # Both errors are rounding noise. Over 708 tokens, each mean is uncertain by about 3%.
    assert (out.logprobs[out.response_mask] - truth).abs().mean() < 1.15 * (
        own - truth
    ).abs().mean()


def assert_same_gradients(model, expected, tolerance=1e-5):
    """Each weight's, relative to its norm. ``model`` may be sharded."""
    pairs = zip(model.parameters(), expected.named_parameters(), strict=True)
    for ours, (name, theirs) in pairs:
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            whole = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
            assert (whole - theirs.grad).norm() <= tolerance * theirs.grad.norm(), name
