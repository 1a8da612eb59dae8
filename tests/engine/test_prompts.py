import numpy as np
import pytest
import torch

import rollout
from tests import oracle, tiny

PROMPTS = [[5, 0, 7], [0]]


@pytest.mark.parametrize(
    ("prompts", "mask"),
    [
        (PROMPTS, None),
        ([torch.tensor(p) for p in PROMPTS], None),
        ([np.array(p, np.int32) for p in PROMPTS], None),
        (torch.tensor([[5, 0, 7], [0, 0, 0]]), torch.tensor([[1, 1, 1], [0, 0, 1]])),
        (torch.tensor([[5, 0, 7], [0, -100, 999]]), torch.tensor([[1, 1, 1], [1, 0, 0]]).bool()),
        (np.array([[5, 0, 7], [0, 0, 0]]), np.array([[1, 1, 1], [0, 0, 1]])),
    ],
    ids=["lists", "tensors", "arrays", "left-padded", "right-padded", "padded-array"],
)
def test_every_form_of_ids_gives_the_same_prompts(llama, prompts, mask):
    out = rollout.generate(llama, prompts, attention_mask=mask, max_new_tokens=3, pad_id=0)
    oracle.assert_matches(llama, PROMPTS, out)


def test_a_tensor_without_a_mask_has_no_padding(llama):
    out = rollout.generate(llama, torch.tensor([[0, 1, 0]]), max_new_tokens=3)
    oracle.assert_matches(llama, [[0, 1, 0]], out)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, "prompt 1 is empty"),
        ([[1], [2, 101]], {}, "prompt 1 holds the id 101, outside the vocabulary"),
        ([[-1]], {}, "prompt 0 holds the id -1"),
        ([[1], [1] * 128], {}, "prompt 1 has 128 tokens.*context of 128"),
        ([[1], [1] * 20], {"max_cache_tokens": 16}, "prompt 1 needs 23 .*max_cache_tokens is 16"),
        ([[1.0]], {}, "prompt 0 holds a float"),
        ([1, 2], {}, "single prompt also goes in a list"),
        ("hello", {}, "prompts must be a list"),
        (["hello"], {}, "prompt 0 is text, which needs tokenizer"),
        (torch.tensor([1, 2]), {}, r"must be \[b, s\]"),
        (torch.tensor([[1, 2], [9, 2]]), {"pad_id": 9}, "prompt 1 starts or ends.*attention_mask"),
        (np.array([[9, 1]]), {"pad_id": 9}, "prompt 0 starts or ends.*attention_mask"),
        (torch.tensor([[1, 9]]), {"pad_id": 9}, "prompt 0 starts or ends.*attention_mask"),
        (torch.ones(1, 3).long(), {"attention_mask": torch.tensor([[1, 0, 1]])}, "prompt 0.*hole"),
        (torch.ones(1, 2).long(), {"attention_mask": torch.zeros(1, 2)}, "prompt 0 is empty"),
        (torch.ones(1, 2).long(), {"attention_mask": torch.ones(1, 3)}, "attention_mask is"),
        (torch.ones(1, 2).long(), {"attention_mask": torch.tensor([[1, 2]])}, "only 0 and 1"),
        ([[1]], {"attention_mask": torch.ones(1, 1)}, "attention_mask goes with"),
    ],
)
def test_a_bad_prompt_is_named(llama, layout, prompts, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rollout.generate(llama, prompts, max_new_tokens=4, layout=layout, **options)


@pytest.mark.parametrize("source", ["tokenizer", "config", "generation_config"])
@pytest.mark.parametrize("rows", [[[257, 1, 2], [257, 3, 4]], [[1, 2, 3], [4, 5, 257]]])
def test_a_tensor_that_may_be_padded_needs_a_mask(tokenizer, source, rows):
    model, tokens = tiny.llama(vocab=tiny.BYTE_VOCAB), torch.tensor(rows)
    options = {"max_new_tokens": 1, "tokenizer": tokenizer if source == "tokenizer" else None}
    if source != "tokenizer":
        getattr(model, source).pad_token_id = 257
    with pytest.raises(ValueError, match=r"ends with the pad_id 257.*attention_mask"):
        rollout.generate(model, tokens, **options)
    out = rollout.generate(model, tokens, attention_mask=torch.ones_like(tokens), **options)
    assert out.tokens[:, :3].tolist() == rows
