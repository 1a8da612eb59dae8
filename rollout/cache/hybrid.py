"""The paged cache of a hybrid model, in which some layers keep a state of fixed size for each row.

A state sums up all the tokens before it, so it cannot be cut back to a shorter prefix. What is
shared is a whole prompt. Its first branch leaves a copy of its state from just before the prompt's
last token. Later branches start from that copy, and each runs the last token for its logits. A
finished branch that is kept leaves such a copy too, for the prompts that start with all its tokens.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count

import torch
from torch import Tensor

from rollout.cache import Leaders
from rollout.cache.branch import Branch, Span, Spans
from rollout.cache.paged import PagedCache
from rollout.cache.prefix_tree import Need
from rollout.kernels.device import to_device
from rollout.models.attention import Mixer, State
from rollout.models.shadow import ModelInput

_PROMPTS_KEPT = 4  # a prompt's samples are admitted one after another, so few are needed


@dataclass(eq=False)
class _SharedPrompt:
    """A prompt, with the states from just before its last token."""

    prompt: list[int]
    tree_key: list[int]  # the prompt under which the prefix tree knows its keys and values
    author: Branch | None  # the branch that has yet to compute ``states``
    states: dict[int, State] = field(default_factory=dict)  # by layer

    @property
    def length(self) -> int:
        return len(self.prompt) - 1


@dataclass(frozen=True)
class _Piece:
    """Tokens of one branch that go through a mixer in a call of their own."""

    branch: Branch
    tokens: slice  # of the forward
    is_first: bool  # whether no token precedes them
    source: _SharedPrompt | None  # whose states they start from
    completes: _SharedPrompt | None  # whose states they end in


class HybridCache(PagedCache):
    can_rewind = can_run_ahead = False

    def __init__(self, max_tokens: int, device: torch.device) -> None:
        super().__init__(max_tokens, device)
        self._states = StateTable()
        self._recent: deque[_SharedPrompt] = deque(maxlen=_PROMPTS_KEPT)
        self._shared: dict[Branch, _SharedPrompt] = {}  # until the branch has passed that point
        self._kept: list[_SharedPrompt] = []  # finished branches, the newest last
        self._roots: dict[Branch, int] = {}  # what stands for each one's first token in the tree
        self._tree_roots = count(-2, -1)  # no token has these ids
        self._pieces: list[_Piece] = []
        self._copies: list[tuple[Branch, _SharedPrompt]] = []  # for single tokens to start from
        self._single_tokens = torch.arange(0)  # in the order of their branches' lines

    def admit(self, branches: Sequence[Branch], leaders: Leaders, growth: int = 0) -> bool:
        prompts = [self._find_prompt(branch) or self._new_prompt(branch) for branch in branches]
        needs = [
            Need([shared.tree_key[0], *branch.prompt[1:]], branch.likely_cached, shared.length)
            for branch, shared in zip(branches, prompts, strict=True)
        ]
        if not self._reserve(branches, needs, growth):
            return False
        for branch, shared in zip(branches, prompts, strict=True):
            # A copied state is right only beside all the keys and values of the same tokens.
            assert shared.author is branch or branch.cached == shared.length
            self._states.add(branch)
            self._roots[branch] = shared.tree_key[0]
            if shared.length:
                self._shared[branch] = shared
                if shared.author is branch:
                    self._recent.append(shared)
        return True

    def release(self, branch: Branch) -> None:
        super().release(branch)
        self._states.remove(branch)
        del self._roots[branch]
        shared = self._shared.pop(branch, None)
        if shared is not None and shared.author is branch and shared in self._recent:
            self._recent.remove(shared)

    def keep(self, branch: Branch) -> None:
        tokens = branch.tokens(0, branch.length)
        kept = _SharedPrompt(tokens, [self._roots[branch], *tokens[1:]], None)
        kept.states = self._states.copy_of(branch)
        self._keep_as(branch, kept.tree_key[: kept.length])
        others = [x for x in self._kept if x.prompt != tokens[: len(x.prompt)]]
        self._kept = [*others, kept][-max(self.histories, 1) :]

    def forget(self, tokens: Sequence[int]) -> None:
        ended = list(tokens)
        for kept in [x for x in self._kept if x.prompt == ended[: len(x.prompt)]]:
            self._kept.remove(kept)
            self.tree.forget(kept.tree_key)

    def prepare(self, spans: Spans) -> ModelInput:
        self._pieces, self._copies = [], []
        single_tokens: dict[Branch, int] = {}
        offset = 0
        for span in spans:
            start = self._plan_pieces(span, offset)
            offset += len(span)
            if start < span.end:
                single_tokens[span.branch] = offset - 1
        branches = self._states.move_to_front(list(single_tokens))
        self._single_tokens = to_device([single_tokens[each] for each in branches], self.device)
        return replace(super().prepare(spans), mix=self._mix)

    def clear(self) -> None:
        super().clear()
        self._states, self._pieces, self._copies = StateTable(), [], []
        for table in (self._recent, self._shared, self._kept, self._roots):
            table.clear()

    def _find_prompt(self, branch: Branch) -> _SharedPrompt | None:
        same = [x for x in self._recent if x.prompt == branch.prompt]
        for shared in same + [x for x in self._kept if x.prompt == branch.prompt[: len(x.prompt)]]:
            if self.tree.has(shared.tree_key[: shared.length]):
                return shared
        return None

    def _new_prompt(self, branch: Branch) -> _SharedPrompt:
        """A new entry. In the tree its first token is made up, so it shares no other's prefix."""
        tree_key = [next(self._tree_roots), *branch.prompt[1:]]
        return _SharedPrompt(branch.prompt, tree_key, author=branch)

    def _plan_pieces(self, span: Span, offset: int) -> int:
        """Plan the span's calls, and return the position at which they end.

        They may leave its last token, which then runs in one batch with the decoding rows' tokens.
        """
        branch, start = span.branch, span.start
        shared, source = self._shared.get(branch), None

        def add_piece(end: int, completes: _SharedPrompt | None = None) -> int:
            tokens = slice(offset + start - span.start, offset + end - span.start)
            self._pieces.append(_Piece(branch, tokens, start == 0, source, completes))
            return end

        if shared is not None and shared.author is not branch:
            source = self._shared.pop(branch)
        elif shared is not None and span.end >= shared.length:
            self._shared.pop(branch).author = None
            start = add_piece(shared.length, completes=shared)
        if span.end - start > 1 or start == 0:
            return add_piece(span.end)
        if source is not None:
            self._copies.append((branch, source))
        return start

    def _mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Run the prepared forward's tokens ``[t, e]`` through one layer's mixer."""
        layer, states = mixer.layer, self._states
        results: list[tuple[slice | Tensor, Tensor]] = []
        for piece in self._pieces:
            if piece.source is not None:
                states.write(layer, piece.branch, piece.source.states[layer])
            before = None if piece.is_first else states.of_branch(layer, piece.branch)
            result, after = mixer.advance(hidden[None, piece.tokens], before)
            results.append((piece.tokens, result[0]))
            if piece.is_first:
                states.write(layer, piece.branch, after)
            if piece.completes is not None:
                piece.completes.states[layer] = {key: x.clone() for key, x in after.items()}
        for branch, source in self._copies:
            states.write(layer, branch, source.states[layer])
        if rows := len(self._single_tokens):
            result, _ = mixer.advance(hidden[self._single_tokens, None], states.front(layer, rows))
            results.append((self._single_tokens, result[:, 0]))
        output = results[0][1].new_empty(len(hidden), results[0][1].shape[-1])
        for tokens, result in results:
            output[tokens] = result
        return output


class StateTable:
    """Each layer's states are tensors ``[lines, ...]``, in which each branch has one line.

    The branches that decode are kept in the first lines. A step then updates a slice in place, and
    copies only the states of the few branches that have to change places.
    """

    def __init__(self) -> None:
        self._layers: dict[int, State] = {}
        self._branches: list[Branch | None] = []  # by line
        self._lines: dict[Branch, int] = {}

    def add(self, branch: Branch) -> None:
        if None not in self._branches:
            self._branches.append(None)
        line = self._lines[branch] = self._branches.index(None)
        self._branches[line] = branch

    def remove(self, branch: Branch) -> None:
        self._branches[self._lines.pop(branch)] = None

    def move_to_front(self, branches: Sequence[Branch]) -> list[Branch]:
        """Give these branches the first lines, and return them in the order of those."""
        self._make_room()
        chosen, count = set(branches), len(branches)
        gaps = [line for line in range(count) if self._branches[line] not in chosen]
        outside = [branch for branch in branches if self._lines[branch] >= count]
        for gap, branch in zip(gaps, outside, strict=True):
            self._swap(gap, self._lines[branch])
        return sorted(branches, key=self._lines.__getitem__)

    def front(self, layer: int, count: int) -> State:
        """Views of the first ``count`` lines."""
        return {key: tensor[:count] for key, tensor in self._layers[layer].items()}

    def of_branch(self, layer: int, branch: Branch) -> State:
        """Views of the branch's line, each ``[1, ...]``."""
        line = self._lines[branch]
        return {key: tensor[line : line + 1] for key, tensor in self._layers[layer].items()}

    def copy_of(self, branch: Branch) -> dict[int, State]:
        views = {layer: self.of_branch(layer, branch) for layer in self._layers}
        return {layer: {key: x.clone() for key, x in own.items()} for layer, own in views.items()}

    def write(self, layer: int, branch: Branch, state: State) -> None:
        if layer not in self._layers:
            lines = len(self._branches)
            self._layers[layer] = {
                key: x.new_empty(lines, *x.shape[1:]) for key, x in state.items()
            }
        for key, view in self.of_branch(layer, branch).items():
            view.copy_(state[key])

    def _make_room(self) -> None:
        for state in self._layers.values():
            for key, old in state.items():
                if len(old) < len(self._branches):
                    # A quarter more, so that rows that come one by one seldom cause a copy.
                    state[key] = old.new_empty(len(self._branches) * 5 // 4, *old.shape[1:])
                    state[key][: len(old)] = old

    def _swap(self, gap: int, line: int) -> None:
        displaced, branch = self._branches[gap], self._branches[line]
        assert branch is not None
        for state in self._layers.values():
            for tensor in state.values():
                if displaced is None:
                    tensor[gap] = tensor[line]
                else:
                    tensor[[gap, line]] = tensor[[line, gap]]
        self._branches[gap], self._branches[line] = branch, displaced
        self._lines[branch] = gap
        if displaced is not None:
            self._lines[displaced] = line
