"""Generation and scoring on one model, against the oracle."""

import torch

import rollout
from tests import oracle, tiny

PROMPTS = tiny.prompts(13, 2, 7)


def check(model, **options):
    """Both layouts and ``score`` match the oracle, well past any window."""
    for layout in ("packed", "padded"):
        out = rollout.generate(
            model, PROMPTS, max_new_tokens=[18, 18, 4], n=2, layout=layout, **options
        )
        oracle.assert_matches(model, PROMPTS, out)
    torch.testing.assert_close(rollout.score(model, out), out.logprobs, atol=2e-4, rtol=0)
    return out
