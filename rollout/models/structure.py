"""Descriptions of the modules that many model families share.

A shadow says which of its modules compute these functions, and with which weights. A back end in
``kernels`` may then give such a module a faster forward.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from rollout.models.attention import AttentionSpec


@dataclass(frozen=True)
class TransposedLinear:
    """``F.linear(x, weight, bias)``, where ``weight`` is a transposed view of the parameter."""

    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class LoRA:
    """``F.linear(x, weight, bias) + scale * up(down(x))``. With a ``magnitude``, it is DoRA."""

    weight: Tensor
    bias: Tensor | None
    down: Any
    up: Any
    scale: float
    magnitude: Tensor | None
    is_enabled: bool

    @property
    def is_plain(self) -> bool:
        """Whether it adds no more than ``scale * (x @ down.weight.T) @ up.weight.T``."""
        are_bare = all(type(x) is nn.Linear and x.bias is None for x in (self.down, self.up))
        return not self.is_enabled or (are_bare and self.magnitude is None)


@dataclass(frozen=True)
class RMSNorm:
    """``F.rms_norm(x, weight.shape, weight, eps)``, computed in fp32."""

    weight: Tensor
    eps: float


@dataclass(frozen=True)
class SwiGLU:
    """``down(silu(gate(x)) * up(x))``."""

    silu: nn.Module
    gate: nn.Module
    up: nn.Module
    down: nn.Module


@dataclass(frozen=True)
class SplitRotary:
    """Rotary embeddings in which feature ``i`` of a head is paired with feature ``i + d / 2``."""

    cos: Tensor  # [t, d]
    sin: Tensor  # [t, d]


@dataclass(frozen=True)
class InterleavedRotary:
    """Rotary embeddings in which neighbouring features are paired.

    As the description of a module, the table has a line for every position, and the module is
    called as ``forward(x [1, t, h, d], input_pos=[1, t])``.
    """

    table: Tensor  # [t, d / 2, 2]: the cosine and the sine of each pair


Rotary = SplitRotary | InterleavedRotary


@dataclass(frozen=True)
class DecoderLayer:
    """``y = x + attention(attention_norm(x))``, and then ``y + mlp(mlp_norm(y))``."""

    spec: AttentionSpec
    attention_norm: RMSNorm
    projections: Sequence[Any]  # q, k, v and output
    head_norms: Sequence[RMSNorm]  # of q and of k, or none
    head_size: int
    mlp_norm: RMSNorm
    mlp: SwiGLU
    positions_argument: str  # the keyword under which its forward gets the positions
    # From that argument to the rotation. Layers that rotate alike have equal functions.
    rotary_at: Callable[[Any], Rotary]

    @property
    def all_projections(self) -> list[Any]:
        """q, k, v, output, gate, up and down."""
        return [*self.projections, self.mlp.gate, self.mlp.up, self.mlp.down]

    @property
    def all_norms(self) -> list[RMSNorm]:
        """The attention's and the MLP's, and then any of q and of k."""
        return [self.attention_norm, self.mlp_norm, *self.head_norms]


Description = TransposedLinear | LoRA | RMSNorm | SwiGLU | InterleavedRotary
