"""OpenVINO GenAI's continuous batching, on an export of the model that is not timed."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.workloads import Workload

_NO_TELEMETRY = {"CI": "true"}


def export(model: str, exporter: Path, scratch: Path) -> None:
    """``exporter`` is ``optimum-cli`` in an environment of its own, as it pins transformers."""
    settings = ["--weight-format", "fp32", "--task", "text-generation-with-past"]
    command = [str(exporter), "export", "openvino", "-m", model, *settings]
    subprocess.run(
        [*command, str(scratch / "openvino")], env=os.environ | _NO_TELEMETRY, check=True
    )


def load(scratch: Path, dtype: torch.dtype) -> Callable[[Workload], int]:
    os.environ |= _NO_TELEMETRY
    import openvino
    import openvino_genai as genai

    scheduling = genai.SchedulerConfig()
    scheduling.enable_prefix_caching, scheduling.max_num_batched_tokens = True, 512
    precision = "bf16" if dtype == torch.bfloat16 else "f32"  # its defaults are lower
    properties = {
        "INFERENCE_PRECISION_HINT": precision,
        "KV_CACHE_PRECISION": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,
    }
    pipeline = genai.ContinuousBatchingPipeline(scratch / "openvino", scheduling, "CPU", properties)

    def run(work: Workload) -> int:
        # As requests of their own, a prompt's samples would take over twice as long.
        prompts = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in work.prompts]
        configs = []
        for seed in range(len(prompts)):
            config = genai.GenerationConfig(
                max_new_tokens=work.new_tokens, ignore_eos=not work.stops, logprobs=1
            )
            config.stop_token_ids = set(work.stops)
            if work.temperature:
                config.do_sample, config.temperature = True, work.temperature
                config.top_k, config.rng_seed, config.num_return_sequences = 0, seed, work.n
            configs.append(config)
        results = pipeline.generate(prompts, configs)
        samples = [ids for result in results for ids in result.m_generation_ids]
        if len(samples) != len(work.rows):
            raise RuntimeError(f"OpenVINO returned {len(samples)} of {len(work.rows)} samples")
        return sum(map(len, samples))

    return run
