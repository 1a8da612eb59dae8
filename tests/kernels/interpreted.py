"""The Triton kernel and its cache on a CPU. ``test_triton`` runs these in Triton's interpreter."""

import pytest
import torch

import rollout
from rollout import compiled
from rollout.kernels import ragged, ragged_triton
from rollout.kernels.attention import AttentionSpec
from tests import oracle, tiny
from tests.models.test_transformers import SETTINGS
from tests.test_compiled import PROMPTS
from tests.test_modes import nearly
from tests.test_turns import OFTEN, reply_of

OPTIONS = {"max_new_tokens": [4, 6, 5, 2, 3], "seed": 0}
TRITON = {"layout": "packed", "compile": True}


def assert_kernel_equals_its_twin(spec, h, kv, d, dtype, device):
    lengths, counts = [1, 2, 70, 37, 150], [1, 1, 1, 37, 21]
    contexts = torch.randperm(400)[: sum(lengths)].split(lengths)
    table = ragged.SlotTable.of(contexts, counts, torch.device(device))
    keys, values = torch.full((2, kv, 400, d), torch.nan, dtype=dtype, device=device)
    keys[:, table.slots], values[:, table.slots] = torch.randn(2, kv, sum(lengths), d).to(keys)
    q = torch.randn(h, sum(counts), d).to(keys).transpose(0, 1)
    expected = ragged.gathered_attention(spec, q.float(), keys.float(), values.float(), table)
    for most in (1, ragged_triton.block_tokens(h, kv)):
        blocks, first = [], 0
        for count, start, end in table.rows:
            for i in range(0, count, most):
                blocks.append((first + i, min(most, count - i), start, end - start - count + i))
            first += count
        blocks = torch.tensor(blocks, device=device).T.contiguous()
        out = ragged_triton.attention(spec, q, keys, values, table.slots, blocks, most)
        tolerance = max(2e-5, 4 * torch.finfo(dtype).eps)
        torch.testing.assert_close(out.float(), expected, atol=tolerance, rtol=0)


KERNEL_CASES = [
    (AttentionSpec(0, 0.3), 6, 2, 8, torch.float32),
    (AttentionSpec(0, 0.3, window=6, softcap=1.5), 2, 2, 40, torch.float32),
    (AttentionSpec(0, 0.1, window=80, softcap=50), 71, 1, 16, torch.float32),
    (AttentionSpec(0, 0.1), 4, 1, 64, torch.float16),
]


@pytest.mark.parametrize("case", KERNEL_CASES)
def test_the_kernel_equals_its_twin(case):
    assert_kernel_equals_its_twin(*case, "cpu")


@pytest.mark.parametrize("family", ["gemma2", "torchtune"])
def test_the_engine_matches_the_oracle(family):
    model = (
        tiny.llama(family)
        if family == "torchtune"
        else tiny.hf(family, **SETTINGS[family], attention="eager")
    )
    out = rollout.generate(model, PROMPTS, n=2, max_batch_size=3, **TRITON, **OPTIONS)
    oracle.assert_matches(model, PROMPTS, out)
    assert out.completions == rollout.generate(model, PROMPTS, n=2, **OPTIONS).completions


def test_the_modes_work_together(llama):
    options = OPTIONS | {"guidance_scale": 1.2, "environment": reply_of, "stop_tokens": OFTEN}
    out = rollout.generate(llama, PROMPTS, draft=nearly(llama), **TRITON, **options)
    oracle.assert_matches(llama, PROMPTS, out)
    assert out.completions == rollout.generate(llama, PROMPTS, **options).completions
    assert out.stats.accepted
    assert out.lengths.sum() > out.response_mask.sum()


def test_each_bucket_is_recorded_once_and_then_reads_only_its_buffers(llama, monkeypatch):
    sizes, launches, real = [], [], ragged_triton.attention

    def attention(spec, q, *held):
        launches.append((q.shape, [x.data_ptr() for x in held[:-1]], held[-1]))
        return real(spec, q, *held)

    def record(run, *_):
        launches.clear()
        sizes.append([len(run()) for _ in range(3)][-1])  # the warm-up, which must do no harm
        first = launches[:2]

        def replay():
            launches.clear()
            result = run()
            assert launches == first
            return result

        return replay

    monkeypatch.setattr(ragged_triton, "attention", attention)
    monkeypatch.setattr(compiled, "_record", record)
    oracle.assert_matches(llama, PROMPTS, rollout.generate(llama, PROMPTS, **TRITON, **OPTIONS))
    assert sizes == [8, 4, 2, 1]
