"""What the engine needs from a model, whichever library it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rollout.distributed.fsdp import Sharding
from rollout.kernels.cpu.modules import suits_kernels
from rollout.kernels.cpu.tuning import TrainingTuner, Tuner
from rollout.kernels.reference.attention import Attend
from rollout.models import stages
from rollout.models.attention import Router
from rollout.models.copying import copy_tree
from rollout.models.token_mixing import Suspects, attend_to_nothing, require_equal


@dataclass(frozen=True)
class Batch:
    """One forward's input: the tokens of any number of sequences, end to end."""

    tokens: Tensor  # [t]
    positions: Tensor  # [t]
    keep: Tensor  # [k], the tokens whose logits are wanted


class Adapter(ABC):
    """A shadow of the user's model for one call: its code and its weights, with our attention.

    Only the values of ``Parameter``s stay live in a shadow. Flags, buffers and replaced parameters
    go stale, so none outlives its call.
    """

    head: nn.Module  # the projection onto the vocabulary, or in a scalar model onto one number
    vocab_size: int
    hidden_size: int  # of what the head reads
    context: int  # the longest sequence that the model runs exactly
    kv_width: int  # key/value heads times head size
    receive: stages.Receive | None = None  # the input of a pipeline stage after the first

    def __init__(self, model: nn.Module, *, training: bool, scalar: bool) -> None:
        self.name, self.scalar = type(model).__name__, scalar
        self.sharding = sharding = Sharding(model)
        parameters = [p for p in model.parameters() if not stages.is_dropped(p)]
        self.device = sharding.device(parameters[0])
        self.dtype = next(sharding.dtype(p) for p in parameters if p.is_floating_point())
        self.weight_bytes = sum(p.numel() * sharding.dtype(p).itemsize for p in parameters)
        twins: dict[int, nn.Module] = {}
        self.root = copy_tree(model, checkpointing=training, twins=twins)
        self.layers = stages.layers_of(self.root)
        self.held = stages.held_layers(self.layers)  # all, but on a pipeline stage
        self._has_head = self.held[-1:] == [len(self.layers) - 1]
        self.suspects = Suspects(self.root)
        sharding.attach(twins, self.layers if training else None)
        self.router = Router()
        self.tuner = TrainingTuner() if training else Tuner()

    @abstractmethod
    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The shadow's own forward, from ``[1, t]`` to logits ``[1, t, v]``."""

    @abstractmethod
    def _tune_layers(self) -> None:
        """Hand the whole layers that it knows to a ``LayerTuner``."""

    @abstractmethod
    def _tune_blocks(self, pack: bool) -> None:
        """Tune the library's own kinds of module."""

    def tune(self, *, pack: bool) -> None:
        """Swap in tuned forwards, from the outside in. ``pack`` lets them copy weights."""
        if not self.tuner.training and suits_kernels(next(self.layers.parameters())):
            self._tune_layers()
        self._tune_blocks(pack)
        self.tuner.tune_tree(self.root if self._has_head else self.layers, pack=pack)

    def logits(self, batch: Batch, attend: Attend) -> Tensor:
        """``[k, v]``, for the tokens that the batch keeps. An earlier stage gives ``[t, e]``."""
        # Some heads, such as torchao's, fail on no tokens. So one goes through, and is dropped.
        keep = batch.keep if len(batch.keep) else slice(1)
        output = self._forward(batch, attend, lambda hidden: hidden[:, keep])
        return output[: len(batch.keep)] if self._has_head else output

    def prepare_to_compile(self) -> None:
        """Make ``all_logits`` traceable, or refuse. Another shadow must keep watch on the hooks."""
        self.suspects.stop_watching()

    def all_logits(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """``[t, v]``, with none of the checks of ``logits``."""
        self.router.attend, self.router.layers_run, self.router.specs = attend, [], {}
        return self._run(tokens[None], positions[None])[0]

    def hidden(self, batch: Batch, attend: Attend) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The head's input ``[k, e]``, and a function from any rows of it to their logits.

        That function is this shadow without its layers, so whatever the model does after the
        projection, such as a soft cap, is still done by its own code. It uses the shadow up.
        """
        kept: list[Tensor] = []

        def capture(hidden: Tensor) -> Tensor:
            # Plain indexing would sum a repeated token's gradients in an order that varies.
            kept.append(hidden[0].index_select(0, batch.keep))
            return hidden[:, :1]

        def to_logits(hidden: Tensor) -> Tensor:
            with self._head_reads(lambda _: hidden[None]):
                return self._run(batch.tokens[None, :1], batch.positions[None, :1]).squeeze(0)

        self._forward(batch, attend, capture)
        del self.layers[:]
        return kept.pop(), to_logits

    def close(self) -> None:
        """Let go of the weight copies and the cache now, even if a traceback holds the shadow."""
        self.tuner.close()
        vars(self.router).pop("attend", None)

    def clear_suspects(self) -> None:
        """Refuse the model if code that we do not know would mix the sequences of a batch."""
        if names := self.suspects.take():
            # One token at one position, at two places in a batch, with other neighbours in each.
            ids = torch.arange(8, device=self.device)
            others = torch.where(ids == 3, 7, ids + 8)
            batches = [
                Batch(ids % self.vocab_size, ids, ids[7:]),
                Batch(others % self.vocab_size, ids.roll(4), ids[3:4]),
            ]
            first, second = map(self._probe, batches)
            require_equal(first, second, self.dtype, self.name, names)

    @torch.no_grad()
    def _probe(self, batch: Batch) -> Tensor:
        def made_up(like: Tensor) -> Tensor:
            features = torch.arange(like.shape[-1], device=like.device)
            return (batch.tokens[None, :, None] * features).sin().to(like.dtype)

        real, self.receive = self.receive, made_up
        output, self.receive = self.logits(batch, attend_to_nothing), real
        return output if self._has_head else output[batch.keep]

    def _forward(self, batch: Batch, attend: Attend, select: Callable[[Tensor], Tensor]) -> Tensor:
        self.router.attend, self.router.layers_run = attend, []
        try:
            with self._head_reads(select), stages.entering(self.layers, self.held[0], self.receive):
                logits = self._run(batch.tokens[None], batch.positions[None])[0]
        except stages.Handover as handover:
            logits = handover.hidden[0]
        if self._has_head and not self.scalar and logits.shape[-1] != self.vocab_size:
            raise ValueError(
                f"model: the output layer of this {self.name} does not have one logit for each of "
                f"its {self.vocab_size} tokens. Is it a reward or value model?"
            )
        if self.router.layers_run != self.held:
            raise ValueError(
                f"model: {self.name} is not supported as it is set up: each of its "
                f"{len(self.held)} layers must call the library's attention once, and the calls "
                f"came from layers {self.router.layers_run}"
            )
        self.clear_suspects()  # a hook shows only when it runs whether it changes anything
        self.router.attend = attend  # a checkpointed layer runs again in the backward pass
        return logits

    @contextmanager
    def _head_reads(self, select: Callable[[Tensor], Tensor]) -> Iterator[None]:
        def hook(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            return select(args[0])

        with self.head.register_forward_pre_hook(hook, prepend=True):
            yield
