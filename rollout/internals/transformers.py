"""What we use of transformers that it does not promise to keep."""

from typing import Any


def set_attention_implementation(config: Any, name: str) -> None:
    """Models with this config call the function that ``AttentionInterface`` has under ``name``."""
    config._attn_implementation = name


def keep_expert_routing_on_device(config: Any) -> None:
    """Choose the implementation of a mixture of experts that reads no value on the host."""
    config._experts_implementation = "batched_mm"


def ignore_unexpected_weights(model_class: Any, pattern: str) -> None:
    """``from_pretrained`` will not warn of a checkpoint's spare weights whose names match."""
    model_class._keys_to_ignore_on_load_unexpected = [pattern]
