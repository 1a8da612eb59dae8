"""The sizes of real models, for random weights, as the keywords of ``AutoConfig.for_model``."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_TINY = {"vocab_size": 600, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}

LLAMA_3_2_1B: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
    "tie_word_embeddings": True,
}


def _qwen3(layers: int, e: int, mlp: int, heads: int, **others: Any) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": e,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
        "tie_word_embeddings": True,
    } | others


QWEN3 = {
    "0.6B": _qwen3(28, 1024, 3072, 16),
    "1.7B": _qwen3(28, 2048, 6144, 16),
    "4B": _qwen3(36, 2560, 9728, 32),
    "30B-A3B": _qwen3(
        48,
        2048,
        6144,
        32,
        model_type="qwen3_moe",
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        tie_word_embeddings=False,
    ),
}


def random_model(sizes: dict[str, Any], device: str) -> Any:
    """In bf16. For a CPU it is tiny."""
    tiny = _TINY | {"num_attention_heads": 8, "head_dim": 8} if device == "cpu" else {}
    config = AutoConfig.for_model(**sizes | tiny, bos_token_id=None, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
