"""The Triton kernel and its cache on a CPU. ``test_triton`` runs these in Triton's interpreter."""

import pytest

import rollout
from rollout.engine import compiled
from rollout.kernels.cuda import paged_attention as triton_kernel
from tests import oracle, tiny
from tests.engine.test_compiled import PROMPTS
from tests.engine.test_turns import OFTEN, reply_of
from tests.kernels.triton_twin import KERNEL_CASES, assert_kernel_equals_its_twin
from tests.tiny import SETTINGS, nearly

OPTIONS = {"max_new_tokens": [4, 6, 5, 2, 3], "seed": 0}
TRITON = {"layout": "packed", "compile": True}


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
    sizes, launches, real = [], [], triton_kernel.attention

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

    monkeypatch.setattr(triton_kernel, "attention", attention)
    monkeypatch.setattr(compiled, "_record", record)
    oracle.assert_matches(llama, PROMPTS, rollout.generate(llama, PROMPTS, **TRITON, **OPTIONS))
    assert sizes == [8, 4, 2, 1]
