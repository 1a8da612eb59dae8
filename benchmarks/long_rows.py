"""How the time and the memory of ``score`` and its backward pass grow with a row's length."""

import argparse
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import rollout
from benchmarks.measure import in_new_process, watch_memory

LAYERS, HEADS, HEAD_SIZE, WINDOW, PROMPT, VOCABULARY = 4, 8, 64, 128, 300, 1024
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma2": {"sliding_window": WINDOW},
}


def measure(family: str, length: int) -> tuple[float, float]:
    """Seconds, and the peak in MB above the level after a warm-up. Two rows share a prompt."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=2,
        head_dim=HEAD_SIZE,
        hidden_size=HEADS * HEAD_SIZE,
        intermediate_size=1024,
        vocab_size=VOCABULARY,
        max_position_embeddings=131072,
        **FAMILIES[family],
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    def run(tokens: int) -> float:
        ids = torch.randint(3, VOCABULARY, (2, tokens)).tolist()
        out = rollout.Rollouts.from_tokens([ids[0][:PROMPT]] * 2, [x[PROMPT:] for x in ids])
        start = time.perf_counter()
        rollout.score(model, out).sum().backward()
        return time.perf_counter() - start

    run(PROMPT + 8)
    peak_mb = watch_memory("cpu")
    return run(length), peak_mb()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_rows", description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--lengths", nargs=2, type=int, default=[1000, 10000])
    args = parser.parse_args()
    for family in args.families:
        short, long = (in_new_process(measure, family, length) for length in args.lengths)
        for unit, a, b in zip(("s", "MB"), short, long, strict=True):
            print(
                f"{family:8} {a:7.1f} {unit:2} to {b:7.1f} {unit:2}: {b / a:4.1f} times", flush=True
            )


if __name__ == "__main__":
    main()
