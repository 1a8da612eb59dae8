"""A first run says that it compiles, and its rate leaves that time out."""

import time

import numba

import rollout


def test_compiling_is_announced_once_and_is_not_counted(llama, caplog):
    from rollout.kernels.cpu.jit import compiler

    compiling = []

    def compile_a_kernel(rows, logits):
        def kernel(x):
            return (x * 2).sum()

        kernel.__module__ = compiler.__name__
        start = time.perf_counter()
        numba.njit("float32(float32[:])")(kernel)
        compiling.append(time.perf_counter() - start)
        return logits

    start = time.perf_counter()
    out = rollout.generate(llama, [[1]], max_new_tokens=2, logits_processors=[compile_a_kernel])
    assert 0 < out.stats.seconds < time.perf_counter() - start - sum(compiling) / 2
    assert caplog.text.count("Compiling the CPU kernels") == 1
