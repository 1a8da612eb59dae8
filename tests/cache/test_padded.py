import torch

import rollout
from rollout.cache.padded import PaddedCache
from tests import tiny


def test_the_mask_keeps_one_storage_and_is_each_steps_row_of_the_causal_mask(model, monkeypatch):
    steps, attend = [], PaddedCache.attend

    def watch(cache, spec, q, k, v):
        result = attend(cache, spec, q, k, v)
        if spec.layer == 0:
            # Holding the tensors keeps a second allocation from landing on the same address.
            steps.append((cache.mask, cache.layers[0][0], cache.mask.clone()))
        return result

    monkeypatch.setattr(PaddedCache, "attend", watch)
    out = rollout.generate(model, tiny.prompts(4, 2, 1), max_new_tokens=[6, 3, 5], layout="padded")

    assert len(steps) == 6
    assert len({(mask.data_ptr(), keys.data_ptr()) for mask, keys, _ in steps}) == 1
    for step, (_, _, mask) in enumerate(steps):
        live = out.lengths > step
        expected = out.causal_mask()[:, out.prompt_length - 1 + step, :-1]
        assert torch.equal(mask[live], expected[live])
