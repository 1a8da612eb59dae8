import copy
from contextlib import nullcontext

import pytest
import torch

import rollout
from tests import tiny


def head_gradient(model, out, chunk, monkeypatch, context):
    monkeypatch.setattr("rollout.scoring.head.LOGITS_PER_CHUNK", chunk * tiny.VOCAB)
    model = copy.deepcopy(model)
    with context:
        loss = rollout.score(model, out).sum()
    loss.backward()
    weight = (model.lm_head if hasattr(model, "lm_head") else model.output).weight
    assert type(weight) is torch.nn.Parameter
    return weight.grad.float()


@pytest.mark.parametrize("precision", ["bf16", "autocast"])
@pytest.mark.parametrize("library", ["transformers", "torchtune"])
def test_many_chunks_give_the_heads_gradient_as_exactly_as_one(library, precision, monkeypatch):
    model = tiny.llama() if library == "transformers" else tiny.tune("mistral")
    out = rollout.generate(model, tiny.prompts(3), max_new_tokens=2, n=300, temperature=0)
    context = torch.autocast("cpu", torch.bfloat16) if precision == "autocast" else nullcontext()
    if precision == "bf16":
        model = model.bfloat16()
    whole, chunked = (head_gradient(model, out, x, monkeypatch, context) for x in (600, 4))
    assert (chunked - whole).norm() < torch.finfo(torch.bfloat16).eps * whole.norm()
