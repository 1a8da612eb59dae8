"""Prompts, random cases and checks that the engine's tests share."""

from functools import cache

import torch

from tests import oracle, tiny
from tests.tiny import SETTINGS, nearly

PROMPTS = tiny.prompts(9, 2, 5)


@cache
def family(name):
    if name == "torchtune":
        return tiny.tune("gemma2", vocab_size=tiny.BYTE_VOCAB, sliding_window_size=5)
    return tiny.hf(name, attention="eager", vocab_size=tiny.BYTE_VOCAB, **SETTINGS.get(name, {}))


def few_letters(rows, logits):
    """Text that repeats, so that lookups and stop strings match."""
    return logits.masked_fill((torch.arange(logits.shape[1]) - 66).abs() > 2, -torch.inf)


def random_case(rng, tokenizer):
    model = family(rng.choice(["llama", "gpt2", "gemma2", "mistral", "torchtune"]))
    start = tiny.prompts(rng.randrange(9), seed=rng.random())[0]
    tails = tiny.prompts(*(rng.randint(1, 12) for _ in range(rng.randint(1, 4))), seed=rng.random())
    prompts = [start + tail for tail in [*tails, rng.choice(tails)]]
    options = {
        "max_new_tokens": [rng.randint(1, 24) for _ in prompts],
        "min_new_tokens": rng.choice([0, 0, 3]),
        "n": rng.randint(1, 3),
        "temperature": rng.choice([0, 0.7, 1]),
        "stop_tokens": rng.choice([[], [64], list(range(20))]),
        "stop_strings": rng.choice([None, ["abc", "ee", "dcdc"]]),
        "logits_processors": rng.choice([None, [few_letters], [few_letters]]),
        "guidance_scale": rng.choice([1, 1, 1.5, 0, -0.5]),
        "negative_prompts": rng.choice([None, prompts[::-1], [[*x, 7, 7] for x in prompts]]),
        "seed": rng.randrange(99),
    }
    engine = {
        "tokenizer": tokenizer,
        "layout": rng.choice(["packed", "padded"]),
        "max_batch_size": rng.choice([None, 1, 2, 5]),
        "max_cache_tokens": rng.choice([None, 92, 200]),
        "draft": rng.choice([None, "lookup", "lookup", model, nearly(model), family("llama")]),
        "draft_tokens": rng.choice([1, 4, 7]),
    }
    return model, prompts, options, engine


@torch.no_grad()
def assert_guided(model, prompts, out, options):
    """``sampling_logprobs`` follow the formula, and greedy tokens are its best."""
    scale, temperature = options["guidance_scale"], options["temperature"]
    negatives = options.get("negative_prompts") or [prompt[-1:] for prompt in prompts]
    for row, (index, ids) in enumerate(zip(out.prompt_index, out.completions, strict=True)):
        own, negative = (oracle.distributions(model, x[index], ids) for x in (prompts, negatives))
        scores = negative + scale * (own - negative)
        for processor in options.get("logits_processors") or ():
            scores = processor(None, scores)
        scores[: options.get("min_new_tokens", 0), options.get("stop_tokens", [])] = -torch.inf
        chosen = (scores / (temperature or 1)).log_softmax(-1)[range(len(ids)), ids]
        expected = chosen if temperature else scores.log_softmax(-1).amax(-1) - chosen
        found = out.sampling_logprobs[row, : len(ids)]
        torch.testing.assert_close(found, expected, atol=2e-4 / (temperature or 1), rtol=0)


def count_tokens(model):
    """The tokens of each forward."""
    counts = []
    model.model.norm.register_forward_hook(lambda *x: counts.append(x[2].shape[1]))
    return counts
