"""The truth for both replays, on one unpadded row. It imports nothing of ours."""

from contextlib import ExitStack, contextmanager

import torch

LISTED = 64  # a larger set is replayed as so many of the likeliest tokens


def filtered(scores, top_k=None, top_p=None, min_p=None, **_):
    """``scores [v]`` after temperature, with ``-inf`` for what the filters rule out."""
    if top_k:
        scores = scores.masked_fill(scores < scores.topk(top_k).values[-1], -torch.inf)
    if top_p:
        best = scores.sort(descending=True).values
        last = (best.double().softmax(0).cumsum(0) < top_p).sum()
        scores = scores.masked_fill(scores < best[last], -torch.inf)
    if min_p:
        shares = scores.softmax(0)
        scores = scores.masked_fill(shares < min_p * shares.max(), -torch.inf)
    return scores


def replayed(scores, token, is_allowed, could_be_sampled, has_filter):
    """The logprob of ``token`` under ``scores [v]``, over the set that stands for the sampler's."""
    size, in_set = int(could_be_sampled.sum()), could_be_sampled.clone()
    if size > LISTED:
        allowed = scores.detach().masked_fill(~is_allowed, -torch.inf)
        in_set = allowed >= allowed.topk(size).values[-1] if has_filter else is_allowed.clone()
        in_set[token] = True
    return scores.masked_fill(~in_set, -torch.inf).log_softmax(0)[token]


def _weights(router, logits, experts):
    """What each family's router gives these experts, by its paper."""
    name = type(router).__name__.removeprefix("Parametrized")
    if name.startswith("GptOss"):
        return logits.gather(1, experts).softmax(1)
    scores = logits.sigmoid() if name.startswith("DeepseekV3") else logits.softmax(1)
    weights = scores.gather(1, experts)
    if getattr(router, "norm_topk_prob", not name.startswith("DeepseekV2")):
        weights = weights / weights.sum(1, keepdim=True)
    return weights * getattr(router, "routed_scaling_factor", 1)


@contextmanager
def routers(model, forced=None):
    """Gives each layer's own choice ``[s, k]``. The first tokens go where ``forced`` says."""
    chosen = {}

    def hook(layer, router, output):
        logits, _, chosen[layer] = output
        if forced is None:
            return output
        experts = torch.cat([forced[layer].long(), chosen[layer][len(forced[layer]) :]])
        return logits, _weights(router, logits, experts), experts

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            if type(module).__name__.endswith("Router"):
                layer = next(int(part) for part in path.split(".") if part.isdigit())
                hooks.enter_context(
                    module.register_forward_hook(lambda x, _, out, i=layer: hook(i, x, out))
                )
        yield chosen
