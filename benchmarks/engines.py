"""Our engine and its peers. Each loads a model and returns a function that runs a workload.

That function samples with no filter, gets the logprobs, and returns the count of real tokens.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import rollout
from benchmarks import openvino_peer
from benchmarks.workloads import Workload
from rollout import hub, masks

Run = Callable[[Workload], int]


@dataclass(frozen=True)
class Setup:
    model: str
    device: str
    peer_batch: int | None  # the most rows that a peer runs at once. By default, what suits it
    scratch: Path
    dtype: torch.dtype = torch.float32


class Ours:
    def __init__(self, load: Callable[[str], nn.Module], layout: str, setup: Setup) -> None:
        self.model, self.layout = _loaded(load, setup), layout
        self.lengths: list[list[int]] = []  # of each prompt's completions, in the last run

    def __call__(self, work: Workload) -> int:
        out = rollout.generate(
            self.model,
            work.prompts,
            layout=self.layout,
            max_batch_size=work.max_batch_size,
            max_cache_tokens=work.max_cache_tokens,
            max_new_tokens=work.new_tokens,
            n=work.n,
            temperature=work.temperature,
            stop_tokens=work.stops,
            seed=0,
        )
        self.lengths = out.lengths.view(-1, work.n).tolist()
        return out.stats.generated


def torchtune(setup: Setup) -> Run:
    from torchtune.generation import generate
    from torchtune.modules import local_kv_cache

    model = _loaded(hub.torchtune_model, setup)

    def run(work: Workload) -> int:
        total = 0
        for tokens, _, pad_id in _batches(work, setup):
            b, p = tokens.shape
            with local_kv_cache(
                model,
                batch_size=b,
                device=tokens.device,
                dtype=setup.dtype,
                decoder_max_seq_len=p + work.new_tokens,
            ):
                out, logits = generate(
                    model,
                    tokens,
                    max_generated_tokens=work.new_tokens,
                    pad_id=pad_id,
                    temperature=work.temperature,
                    stop_tokens=list(work.stops),
                )
            for row, scores in zip(out[:, p:], logits, strict=True):
                _logprobs(scores, row, work)
            total += _real_tokens(out[:, p:], work)
        return total

    return run


def transformers(use_cache: bool, setup: Setup) -> Run:
    model: Any = _loaded(hub.transformers_model, setup)

    def run(work: Workload) -> int:
        total = 0
        sampling = {"do_sample": True, "temperature": work.temperature, "top_k": 0, "top_p": 1.0}
        model.generation_config.eos_token_id = list(work.stops) or None
        for tokens, mask, pad_id in _batches(work, setup):
            recorder = LogprobRecorder(work)
            out = model.generate(
                tokens,
                attention_mask=mask.long(),
                max_new_tokens=work.new_tokens,
                pad_token_id=pad_id,
                use_cache=use_cache,
                logits_processor=[recorder],
                **(sampling if work.temperature else {"do_sample": False}),
            )
            recorder(out, None)
            total += _real_tokens(out[:, tokens.shape[1] :], work)
        return total

    return run


def continuous_batching(setup: Setup) -> Run:
    """That of transformers. It sizes its cache and records its graphs in each call, as we do."""
    from transformers import ContinuousBatchingConfig, GenerationConfig

    model: Any = _loaded(hub.transformers_model, setup)

    def run(work: Workload) -> int:
        sampling = {"do_sample": True, "temperature": work.temperature, "top_k": 0}
        config = GenerationConfig(
            max_new_tokens=work.new_tokens,
            eos_token_id=list(work.stops) or -1,
            num_return_sequences=work.n,
            **(sampling if work.temperature else {}),
        )
        # On a CPU it would take nearly all of the machine's memory.
        share = None if setup.device == "cuda" else 0.1
        batching = ContinuousBatchingConfig(return_logprobs=True, max_memory_percent=share)
        results = model.generate_batch(work.prompts, config, batching, progress_bar=False).values()
        if len(results) < len(work.rows) or any(result.error for result in results):
            raise RuntimeError("transformers' continuous batching did not finish every row")
        return sum(len(result.generated_tokens) for result in results)

    return run


class LogprobRecorder:
    """Keeps one step's logits at a time. ``output_logits`` would keep every step's."""

    def __init__(self, work: Workload) -> None:
        self.work = work
        self.logits: Tensor | None = None
        self.logprobs: list[Tensor] = []

    def __call__(self, tokens: Tensor, logits: Tensor | None) -> Tensor | None:
        if self.logits is not None:
            self.logprobs.append(_logprobs(self.logits, tokens[:, -1], self.work))
        self.logits = logits
        return logits


def convert_for_ctranslate2(model: str, scratch: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(model).convert(str(scratch / "ctranslate2"), quantization="float32")


def ctranslate2(share_prefix: bool, setup: Setup) -> Run:
    """With ``share_prefix``, it is handed the prefix common to all prompts, to compute once."""
    from ctranslate2 import Generator, set_random_seed

    set_random_seed(0)
    to_pieces = hub.tokenizer(setup.model).convert_ids_to_tokens
    generator = Generator(
        str(setup.scratch / "ctranslate2"),
        device=setup.device,
        compute_type=str(setup.dtype).removeprefix("torch."),
        intra_threads=torch.get_num_threads(),
    )

    def run(work: Workload) -> int:
        columns = zip(*(prompt[:-1] for prompt in work.prompts), strict=False)
        shared = len(list(takewhile(lambda ids: share_prefix and len(set(ids)) == 1, columns)))
        results = generator.generate_batch(
            [to_pieces(prompt[shared:]) for prompt in work.prompts],
            num_hypotheses=work.n,
            static_prompt=to_pieces(work.prompts[0][:shared]) or None,
            max_batch_size=max((setup.peer_batch or 64) // work.n, 1),
            max_length=work.new_tokens,
            include_prompt_in_result=False,
            sampling_topk=0 if work.temperature else 1,
            sampling_temperature=work.temperature or 1.0,
            end_token=list(work.stops),
            return_end_token=True,
            return_scores=True,
        )
        return sum(len(ids) for result in results for ids in result.sequences_ids)

    return run


def vllm(setup: Setup) -> Run:
    from vllm import LLM, SamplingParams

    name = str(setup.dtype).removeprefix("torch.")
    engine = LLM(setup.model, dtype=name, skip_tokenizer_init=True, max_model_len=2048)

    def run(work: Workload) -> int:
        engine.reset_prefix_cache()  # new weights would have emptied it
        sampling = SamplingParams(
            n=work.n,
            temperature=work.temperature,
            max_tokens=work.new_tokens,
            stop_token_ids=list(work.stops),
            ignore_eos=True,
            logprobs=0,
            detokenize=False,
        )
        prompts = [{"prompt_token_ids": prompt} for prompt in work.prompts]
        results = engine.generate(prompts, sampling, use_tqdm=False)
        return sum(len(row.token_ids) for result in results for row in result.outputs)

    return run


def _with_lora(load: Callable[[str], nn.Module], name: str) -> nn.Module:
    """Rank 16 on all linear layers, as the recipes add it. New adapters leave the tokens alone."""
    from rollout.trainer.lora import LoraOptions, with_adapters

    return with_adapters(load(name), LoraOptions(rank=16))


def _loaded(load: Callable[[str], nn.Module], setup: Setup) -> nn.Module:
    model = load(setup.model)
    for weight in model.parameters():  # and not the rotary tables
        weight.data = weight.data.to(setup.dtype)
    return model.to(setup.device)


def _batches(work: Workload, setup: Setup) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Left-padded batches of similar lengths, their masks, and a pad id that no prompt holds."""
    rows = sorted(work.rows, key=len)
    used = {token for row in rows for token in row}
    pad_id = next(token for token in range(len(used) + 1) if token not in used)
    # Where rows stop early, a CPU is as fast on small batches, and they take far less memory.
    size = setup.peer_batch or (16 if work.stops and setup.device == "cpu" else 64)
    for start in range(0, len(rows), size):
        batch = rows[start : start + size]
        tokens = masks.pad(batch, len(batch[-1]), pad_id, left=True).to(setup.device)
        yield tokens, tokens != pad_id, pad_id


def _logprobs(logits: Tensor, tokens: Tensor, work: Workload) -> Tensor:
    return (logits / (work.temperature or 1.0)).log_softmax(-1).gather(1, tokens[:, None].long())


def _real_tokens(responses: Tensor, work: Workload) -> int:
    total = 0
    for row in responses.tolist():
        ends = (place + 1 for place, token in enumerate(row) if token in work.stops)
        total += next(ends, len(row))
    return total


OURS: dict[str, Callable[[Setup], Run]] = {
    "rollout-torchtune": partial(Ours, hub.torchtune_model, "auto"),
    "rollout-transformers": partial(Ours, hub.transformers_model, "auto"),
}
WITH_LORA: dict[str, Callable[[Setup], Run]] = {
    "rollout-torchtune-lora": partial(Ours, partial(_with_lora, hub.torchtune_model), "auto"),
    "rollout-transformers-lora": partial(Ours, partial(_with_lora, hub.transformers_model), "auto"),
}
PEERS: dict[str, Callable[[Setup], Run]] = {
    "openvino": lambda setup: openvino_peer.load(setup.scratch, setup.dtype),
    "torchtune": torchtune,
    "transformers": partial(transformers, True),
    "transformers-continuous": continuous_batching,
    "ctranslate2": partial(ctranslate2, False),
    "ctranslate2-prefix": partial(ctranslate2, True),
}
CACHE_CHECK: dict[str, Callable[[Setup], Run]] = {
    "rollout-padded": partial(Ours, hub.transformers_model, "padded"),
    "no-cache": partial(transformers, False),
}
ON_A_GPU: dict[str, Callable[[Setup], Run]] = {"vllm": vllm}
ENGINES = OURS | WITH_LORA | PEERS | CACHE_CHECK | ON_A_GPU
