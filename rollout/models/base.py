"""What the engine needs from a model, whichever library it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rollout.kernels.attention import Attend, AttentionSpec
from rollout.models.shadow import copy_tree
from rollout.models.tuning import Tuner


@dataclass(frozen=True)
class Batch:
    """One forward's input: the tokens of any number of sequences, end to end."""

    tokens: Tensor  # [t]
    positions: Tensor  # [t]
    keep: Tensor  # [k], the tokens whose logits are wanted


class Router:
    """Stands in for the attention of every layer, and hands it to the current ``attend``."""

    attend: Attend

    def __init__(self) -> None:
        self.layers_run: list[int] = []

    def __call__(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """``q [1, h, t, d]`` and ``k, v [1, kv, t, d]`` give ``[1, t, h, d]``."""
        self.layers_run.append(spec.layer)
        # Under autocast, rotary embeddings promote q and k to fp32.
        return self.attend(spec, q[0].to(v.dtype), k[0].to(v.dtype), v[0])[None]


class Adapter(ABC):
    """A shadow of the user's model for one call: its code and its weights, with our attention.

    Only the values of ``Parameter``s stay live in a shadow. Flags, buffers and replaced parameters
    go stale, so none outlives its call.
    """

    layers: nn.ModuleList
    head: nn.Module  # the projection onto the vocabulary
    vocab_size: int
    context: int  # the longest sequence that the model runs exactly
    kv_width: int  # key/value heads times head size

    def __init__(self, model: nn.Module, *, training: bool) -> None:
        self.name = type(model).__name__
        parameters = list(model.parameters())
        self.device = parameters[0].device
        self.dtype = next(p.dtype for p in parameters if p.is_floating_point())
        self.weight_bytes = sum(p.numel() * p.element_size() for p in parameters)
        self.root = copy_tree(model, checkpointing=training)
        self.router = Router()
        self.tuner = Tuner()

    @abstractmethod
    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The shadow's own forward, from ``[1, t]`` to logits ``[1, t, v]``."""

    def tune(self, *, pack: bool) -> None:
        """Swap in tuned linear layers, which have no backward. ``pack`` copies their weights."""
        self.tuner.tune_tree(self.root, pack=pack)

    def logits(self, batch: Batch, attend: Attend) -> Tensor:
        """``[k, v]``, for the tokens that the batch keeps."""
        with self._head_reads(lambda hidden: hidden[:, batch.keep]):
            return self._forward(batch, attend)

    def hidden(self, batch: Batch, attend: Attend) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The head's input ``[k, e]``, and a function from any rows of it to their logits.

        That function is this shadow without its layers, so whatever the model does after the
        projection, such as a soft cap, is still done by its own code. It uses the shadow up.
        """
        kept: list[Tensor] = []

        def capture(hidden: Tensor) -> Tensor:
            kept.append(hidden[0, batch.keep])
            return hidden[:, :0]

        def to_logits(hidden: Tensor) -> Tensor:
            with self._head_reads(lambda _: hidden[None]):
                return self._run(batch.tokens[None, :1], batch.positions[None, :1])[0]

        with self._head_reads(capture):
            self._forward(batch, attend)
        del self.layers[:]
        return kept.pop(), to_logits

    def close(self) -> None:
        """Let go of the weight copies and the cache now, even if a traceback holds the shadow."""
        self.tuner.close()
        vars(self.router).pop("attend", None)

    def _forward(self, batch: Batch, attend: Attend) -> Tensor:
        self.router.attend, self.router.layers_run = attend, []
        logits = self._run(batch.tokens[None], batch.positions[None])[0]
        if self.router.layers_run != list(range(len(self.layers))):
            raise ValueError(
                f"model: {self.name} is not supported as it is set up: each of its "
                f"{len(self.layers)} layers must call the library's attention once, and the calls "
                f"came from layers {self.router.layers_run}"
            )
        return logits

    @contextmanager
    def _head_reads(self, select: Callable[[Tensor], Tensor]) -> Iterator[None]:
        def hook(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            return select(args[0])

        with self.head.register_forward_pre_hook(hook, prepend=True):
            yield

    def require_independent_tokens(self, suspects: list[str]) -> None:
        """Refuse a model in which tokens meet outside attention: packing would mix sequences."""
        ids = torch.arange(8, device=self.device)
        others = torch.where(ids == 3, ids, ids + 8)
        with torch.no_grad():
            first, second = (
                self.logits(Batch(tokens % self.vocab_size, ids, ids[3:4]), _own_value).float()
                for tokens in (ids, others)
            )
        # Equal shapes give equal rounding, except where a router regroups the tokens.
        rounding = max(1e-5, 2 * torch.finfo(self.dtype).eps) * first.abs().max()
        if (first - second).abs().max() > rounding:
            raise ValueError(
                f"model: {self.name} is not supported, because its tokens affect each other "
                f"outside attention. Its unknown modules are {', '.join(suspects)}."
            )


def _own_value(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention in which no token sees another."""
    return (q + (k + v).repeat_interleave(len(q) // len(k), dim=0)).transpose(0, 1)
