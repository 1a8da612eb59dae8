"""The output head in training, which runs on a chunk of tokens at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rollout.internals.torch import parameter_table
from rollout.kernels.device import total_memory
from rollout.models.shadow import Shadow

# Logits that exist at once, in the forward pass and again in the backward pass.
LOGITS_PER_CHUNK = 2**24  # on a CPU: 64 MB in fp32
_GPU_BYTES_PER_LOGIT = 320  # of its total memory. On 80 GB, a chunk is 1 GB in fp32


def tokens_per_chunk(shadow: Shadow) -> int:
    logits = LOGITS_PER_CHUNK
    if shadow.device.type != "cpu":
        logits = total_memory(shadow.device) // _GPU_BYTES_PER_LOGIT
    return max(1, logits // shadow.vocab_size)


def head_bytes(shadow: Shadow) -> int:
    """What the head holds in a backward pass: a chunk's logits with their gradient, and its own."""
    own = sum(x.numel() for x in shadow.head.parameters() if x.requires_grad)
    return 4 * (2 * tokens_per_chunk(shadow) * shadow.vocab_size + own)


def in_chunks(shadow: Shadow, read: Callable[[Tensor, slice], Tensor], hidden: Tensor) -> Tensor:
    """``read(hidden[part], part)``, which calls the head, in parts with few logits each."""
    size = tokens_per_chunk(shadow)
    # The backward pass starts with the last chunk, so that one is full and is not computed again.
    edges = list(range(len(hidden) - size, 0, -size))[::-1]
    if not edges:
        return read(hidden, slice(None))
    slices = map(slice, [0, *edges], [*edges, None])
    *earlier, last = zip(hidden.tensor_split(edges), slices, strict=True)
    gradient_sums = _GradientSums(shadow.head)

    def read_chunk(chunk: Tensor, part: slice) -> Tensor:
        with gradient_sums.collecting():
            return read(chunk, part)

    parts = [checkpoint(read_chunk, *chunk, use_reentrant=False) for chunk in earlier]
    return torch.cat([*parts, read_chunk(*last)])


class _GradientSums:
    """Adds up the chunks' gradients for a module's weights in fp32, and rounds them once.

    Autograd adds gradients in the dtype of the tensor that they meet at. In bf16, a late chunk's
    would be rounded away. So they meet at an fp32 stand-in for each weight, which takes no memory.
    """

    def __init__(self, module: nn.Module) -> None:
        self._places = []
        for each in module.modules():
            table = parameter_table(each)
            for name, weight in table.items():
                if _needs_fp32_sum(weight):
                    zeros = weight.new_zeros((), dtype=torch.float32).expand(weight.shape)
                    self._places.append((table, name, weight, _GradientTo.apply(weight, zeros)))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """In this context, what the module computes sends its gradients to the stand-ins."""
        originals = [table[name] for table, name, _, _ in self._places]
        try:
            for table, name, weight, stand_in in self._places:
                table[name] = _GradientTo.apply(stand_in, weight.detach())
            yield
        finally:
            for (table, name, _, _), original in zip(self._places, originals, strict=True):
                table[name] = original


def _needs_fp32_sum(weight: Tensor | None) -> bool:
    if weight is None or not (weight.requires_grad and torch.is_grad_enabled()):
        return False
    # Under autocast, the chunks would share one cached cast of an fp32 weight, and meet there.
    return weight.dtype != torch.float32 or torch.is_autocast_enabled(weight.device.type)


class _GradientTo(torch.autograd.Function):
    """``values``, whose gradient goes to ``target``. Autograd casts it to that tensor's dtype."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, values: Tensor) -> Tensor:
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None
