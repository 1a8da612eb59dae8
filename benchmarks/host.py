"""The host's time per decode step on the GPU's path, measured without a GPU.

The loop runs as on a GPU, one forward ahead and with the device's block table. Graph replays and
Triton launches do nothing, and the other operators run on tensors so small that only calling them
takes time. The cost of CUDA's own launch calls is not in the figure.
"""

import argparse
import random
import statistics
import time
from contextlib import ExitStack
from unittest.mock import Mock, patch

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from triton.runtime.jit import JITFunction

import rollout
from rollout.engine import sampling
from rollout.kernels import cuda
from rollout.kernels.cuda import checks, graphs, paged_attention

VOCAB, NEW_TOKENS = 16, 512


def without_a_device() -> ExitStack:
    class Recorder:
        __init__ = close = Mock(return_value=None)

        def warm_up(self, step: graphs.Step) -> tuple[torch.Tensor, bool]:
            return step(), False

        def record(self, step: graphs.Step, _: int) -> graphs.Step:
            output = step()
            return lambda: output

    class Download:
        def __init__(self, table: torch.Tensor) -> None:
            self.wait = lambda: torch.zeros_like(table)

    stack = ExitStack()
    stack.enter_context(patch.object(cuda, "DEVICE_TYPE", "cpu"))
    stack.enter_context(patch.object(JITFunction, "run", lambda *_, **__: None))
    stack.enter_context(patch.object(graphs, "Recorder", Recorder))
    stack.enter_context(patch.object(paged_attention, "processor_count", lambda _: 132))
    stack.enter_context(patch.multiple(sampling, Download=Download, SEGMENT=VOCAB))
    stack.enter_context(patch("rollout.kernels.cuda.sampling.uniform", _halves))
    for name in [name for name in vars(checks) if name.endswith("_works")]:
        stack.enter_context(patch.object(checks, name, lambda *_: True))
    return stack


def _halves(keys: torch.Tensor, positions: torch.Tensor, count: int) -> torch.Tensor:
    """Logarithms of uninitialised memory may be slow."""
    return torch.full((len(keys), count), 0.5)


def milliseconds_per_step(model: torch.nn.Module, rows: int) -> float:
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCAB), k=rng.randint(1, 32)) for _ in range(rows)]
    with rollout.Engine(model, max_batch_size=rows, max_cache_tokens=10**6).session() as session:
        session.add(prompts, max_new_tokens=NEW_TOKENS + 3, stop_tokens=[1], temperature=0.7)
        for _ in range(3):  # the prefill and the recording
            session.step()
        start = time.perf_counter()
        while session.unfinished:
            session.advance()
        return (time.perf_counter() - start) / NEW_TOKENS * 1000


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32, 256])
    args = parser.parse_args()
    torch.set_num_threads(1)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, num_hidden_layers=1, **sizes))
    with without_a_device():
        for rows in args.rows:
            median = statistics.median(milliseconds_per_step(model, rows) for _ in range(5))
            print(f"{rows:4} rows: {median:.2f} ms per step", flush=True)


if __name__ == "__main__":
    main()
