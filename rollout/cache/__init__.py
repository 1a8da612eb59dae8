"""The caches. Each keeps what a model has computed of its rows, and runs the next forward."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rollout.cache.branch import Branch, Demand, Spans
from rollout.kernels.cuda.graphs import Graphs
from rollout.kernels.reference.two_way import with_blocks
from rollout.models.attention import Attend
from rollout.models.layout import Block
from rollout.models.routing import Recording
from rollout.models.shadow import ModelInput, Shadow

ROUTING = -1  # the number of the layer whose keys are the tokens' routing
Fill = Callable[[Tensor], None]  # writes sampled tokens over their placeholders, on the device
Leaders = Sequence[Branch] | None


class Cache(ABC):
    """What the scheduler and the runner need of a cache."""

    lockstep: bool  # whether all rows finish their prefill before any of them decodes
    can_rewind: bool  # whether a token that it holds may be computed again
    can_run_ahead = False  # whether ``forward`` takes placeholders for tokens
    graphs: Graphs | None = None  # those that hold its logits. They make it costly to enlarge
    max_tokens: int
    layers: dict[int, tuple[Tensor, Tensor]]  # any keys and values of our own
    histories = 0  # above 0, all finished branches are kept. A hybrid model's hold so many
    keeps_routing = False  # set it only while the cache is clear
    routing: Tensor | None = None  # with that, the latest forward's
    _routing_shape = torch.Size()  # of one token's

    @abstractmethod
    def admit(self, branches: Sequence[Branch], leaders: Leaders, growth: int = 0) -> bool:
        """Make room for the tokens that one row's branches have, or return false.

        It sets each branch's ``capacity``, and its ``cached`` to the tokens that it can reuse.
        ``leaders`` are the branches of a row that has the same prompts and is still in its prefill.
        That row's logits will serve both, so the whole prompt may then count as cached.
        ``growth`` is a hint at the tokens by which the branches that it holds may soon grow.
        """

    @abstractmethod
    def grow(self, branch: Branch, tokens: int) -> bool:
        """Raise the branch's ``capacity`` to at least ``tokens``, or return false."""

    @abstractmethod
    def forward(self, model: Shadow, spans: Spans, fill: Fill | None = None) -> Tensor:
        """``[k, v]``: the logits that the spans ask for, perhaps with meaningless ones after them.

        The next forward may overwrite them.
        """

    @abstractmethod
    def release(self, branch: Branch) -> None:
        """Free a branch. First free any other that depends on this one's unfinished prefill."""

    @abstractmethod
    def clear(self) -> None:
        """Free every branch and all memory. The cache can be used again afterwards."""

    def context(self, branch: Branch, end: int, layer: int) -> Sequence[Tensor]:
        """The keys and the values ``[kv, end, d]`` of the branch's first tokens."""
        raise NotImplementedError

    def store_routing(self, routing: Tensor) -> None:
        """Keep the latest forward's ``routing`` with its keys, as if it were one more layer."""
        raise NotImplementedError

    def routing_of(self, branch: Branch, tokens: int) -> Tensor | None:
        """That of the branch's first ``tokens``, on the CPU. Reading it waits for the device."""
        if ROUTING not in self.layers:
            return None
        kept = self.context(branch, tokens, ROUTING)[0][0]
        return kept.to("cpu", copy=True).unflatten(1, self._routing_shape)

    def keep(self, branch: Branch) -> None:  # noqa: B027
        """A hint before ``release``, that a later prompt may start with this finished branch."""

    def forget(self, tokens: Sequence[int]) -> None:  # noqa: B027
        """A hint, that no later prompt will start with these tokens."""

    def expect(self, demand: Demand) -> None:  # noqa: B027
        """A hint, so that it need not enlarge its buffers in small steps."""

    def limit(self, max_tokens: int) -> None:  # noqa: B027
        """A hint, while it is clear, that only so many tokens now fit in memory."""

    def decode_width(self, branches: int) -> int:
        """The tokens that a decode step computes for so many branches, padding included."""
        return branches

    def _logits(self, model: Shadow, spans: Spans, inputs: ModelInput, attend: Attend) -> Tensor:
        """Run a prepared forward, in which an image's tokens may attend in both directions."""

        def context(block: Block, layer: int, *_: Tensor) -> Sequence[Tensor]:
            return self.context(spans.branches[block.piece], block.end, layer)

        attend = with_blocks(attend, spans.images, context)
        return self._run(model, inputs, partial(model.logits, attend=attend))

    def _run(
        self, model: Shadow, inputs: ModelInput, forward: Callable[[ModelInput], Tensor]
    ) -> Tensor:
        """``forward(inputs)``, whose routing is stored if that is wanted."""
        if not self.keeps_routing:
            return forward(inputs)
        recording = Recording(len(model.layers))
        logits = forward(replace(inputs, route=recording))
        self.routing = recording.routing()
        if self.routing is not None:
            self.store_routing(self.routing)
        return logits
