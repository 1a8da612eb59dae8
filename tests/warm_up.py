"""Compiles the kernels that most tests use, or each test process would do so at once."""

import torch

import rollout
from tests import tiny

for model in (tiny.llama(), tiny.wide_llama(), tiny.wide_llama().to(torch.bfloat16)):
    out = rollout.generate(model, tiny.prompts(9, 2), max_new_tokens=3)
    rollout.score(model, out).sum().backward()
