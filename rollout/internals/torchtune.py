"""What we use of torchtune that it does not promise to keep."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torchtune.models.gemma2._attention import Gemma2Attention

__all__ = ["Gemma2Attention", "leave_wandb_run_open", "replace_attention_call"]


def replace_attention_call(attention: Any, call: Callable[..., Tensor]) -> None:
    """Make a ``MultiHeadAttention`` get its ``[1, h, t, d]`` from ``call(q, k, v, **settings)``.

    Keys and values arrive with their own number of heads.
    """
    attention._attention_call = call
    attention.num_kv_heads = attention.num_heads  # or its forward would expand keys and values


def leave_wandb_run_open(logger: Any) -> None:
    """A ``WandBLogger`` that is collected would finish the run, whoever has opened it."""
    del logger._wandb
