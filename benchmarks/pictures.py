"""``pictures``: SmolVLM-256M-Instruct on 4 drawn pictures x 8 samples, beside transformers."""

import argparse
import os
import random
import time
from statistics import median
from typing import Any

import torch
from PIL import Image
from rollout.configs.dots import draw

import rollout
from benchmarks.measure import in_new_process, watch_memory
from rollout import hub

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURES, SAMPLES, NEW_TOKENS, TEMPERATURE = 4, 8, 64, 0.7
QUESTION = "Describe this picture."


def pictures(count: int, seed: int = 0) -> list[Image.Image]:
    rng = random.Random(seed)
    return [draw(rng.randint(1, 5), rng.randint(1, 5), rng) for _ in range(count)]


def ours(model: Any, processor: Any, chats: list[Any], new_tokens: int) -> int:
    options: Any = {"n": SAMPLES, "temperature": TEMPERATURE, "stop_tokens": []}
    out = rollout.generate(model, chats, tokenizer=processor, max_new_tokens=new_tokens, **options)
    return int(out.lengths.sum())


def transformers(model: Any, processor: Any, chats: list[Any], new_tokens: int) -> int:
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    inputs = processor.apply_chat_template(chats, return_tensors="pt", **options).to(model.device)
    model.generation_config.eos_token_id = None
    out = model.generate(
        **inputs,
        do_sample=True,
        temperature=TEMPERATURE,
        top_k=0,
        num_return_sequences=SAMPLES,
        max_new_tokens=new_tokens,
        output_scores=True,
        return_dict_in_generate=True,
    )
    logprobs = model.compute_transition_scores(out.sequences, out.scores, normalize_logits=True)
    return logprobs.numel()


def measure(engine: str, device: str, dtype: str) -> tuple[float, float]:
    """Seconds, with the processor's, and the peak in MB above the level after loading."""
    model = hub.transformers_model(MODEL).to(device, getattr(torch, dtype))
    processor, run = hub.processor(MODEL, do_image_splitting=False), ENGINES[engine]
    parts = [
        [{"type": "image", "image": x}, {"type": "text", "text": QUESTION}]
        for x in pictures(PICTURES + 1)
    ]
    warm_up, *chats = [[{"role": "user", "content": content}] for content in parts]
    peak_mb = watch_memory(device)
    run(model, processor, [warm_up], 4)
    start = time.perf_counter()
    tokens = run(model, processor, chats, NEW_TOKENS)
    seconds = time.perf_counter() - start
    assert tokens == PICTURES * SAMPLES * NEW_TOKENS
    return seconds, peak_mb()


ENGINES = {"rollout": ours, "transformers": transformers}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pictures", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--runs", type=int, default=3, help="engines take turns; medians count")
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    times: dict[str, list[float]] = {name: [] for name in ENGINES}
    for name in [*ENGINES] * args.runs:
        seconds, peak = in_new_process(measure, name, args.device, args.dtype)
        times[name].append(seconds)
        print(f"{name:12} {seconds:5.1f} s {peak:6.0f} MB", flush=True)
    print(
        f"rollout is {median(times['transformers']) / median(times['rollout']):.2f} times as fast"
    )


if __name__ == "__main__":
    main()
