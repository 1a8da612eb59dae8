"""The shadow: a copy of the user's model that runs its code on its weights, with our attention.

Shapes: ``t`` tokens in a forward, ``k`` of them whose logits are wanted, ``e`` hidden size, ``v``
vocabulary size.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from rollout.distributed.fsdp import Sharding
from rollout.errors import ModelError
from rollout.internals import torch as torch_internals
from rollout.models import stages, structure, token_mixing
from rollout.models.attention import Attend, AttentionHandler, Mix, Mixer, Route
from rollout.models.copying import copy_tree
from rollout.models.layout import Vision
from rollout.models.vocabulary import ImageLimits, Vocabulary

Head = Callable[[Tensor], Tensor]  # from hidden states [k, e] to logits [k, v]


@dataclass(frozen=True)
class ModelInput:
    """One forward's input: the tokens of any number of sequences, end to end."""

    tokens: Tensor  # [t]
    positions: Tensor  # [t]
    logit_indices: Tensor  # [k], the tokens whose logits are wanted
    mix: Mix | None = None  # for a hybrid model
    route: Route | None = None  # for a mixture of experts, see ``routing.py``
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for images, see ``layout.py``


class Shadow(ABC):
    """The base of each model library's shadow. ``make_shadow`` chooses the subclass.

    Only the values of ``Parameter``s stay live in a shadow. Flags, buffers and replaced parameters
    go stale, so a new shadow is made whenever the model may have changed.
    """

    # A subclass sets these.
    head: nn.Module  # the projection onto the vocabulary, or in a scalar model onto one number
    vocab_size: int
    hidden_size: int  # of what the head reads
    context: int  # the longest sequence that the model runs exactly
    kv_width: int  # key/value heads times head size, as a mean over the layers
    state_bytes = 0  # what the layers that keep a state hold for one row, whatever its length
    mixers: Sequence[Mixer] = ()  # those layers' modules, on the fast path
    general_reason: str | None = None  # on the general path, why it cannot take the fast one
    has_experts = False
    has_routers = False  # whose choices can be kept and replayed
    balances_experts = False  # whether its config asks for a loss on the routing of every token
    vision: Vision | None = None  # if it was made for images, and can read them
    image_limits = ImageLimits()
    placeholder_ids: Sequence[int] = ()  # they stand for images, video or sound, and are no text
    router_logits: Sequence[Tensor] = ()  # each [t, experts], after ``keep_router_logits``
    logits_buffer: Tensor | None = None  # where a tuned head may write, during ``write_logits``

    # On a pipeline stage after the first, this fetches the hidden states of the stage before.
    receive_hidden: stages.Receive | None = None
    weights_of_stage: set[Any] | None = None  # after ``keep_only``

    def __init__(self, model: nn.Module, *, for_training: bool, scalar: bool) -> None:
        self.name, self.for_training, self.scalar = type(model).__name__, for_training, scalar
        self.end_ids, self.pad_ids = _end_ids(model), _pad_ids(model)
        self.sharding = sharding = Sharding(model)
        weights = [x for x in model.parameters() if not stages.is_dropped(x)]
        self.device = sharding.compute_device(weights[0])
        self.dtype = next(sharding.compute_dtype(x) for x in weights if x.is_floating_point())
        self.weight_bytes = self._bytes_of(weights)
        copies: dict[int, nn.Module] = {}
        self.root = copy_tree(model, for_training=for_training, copies=copies)
        self.layers = stages.layers_of(self.root)
        self.own_layers = stages.own_layers(self.layers)  # all indices, but on a pipeline stage
        self.expected_layers = self.own_layers  # those that attend or mix in a forward, in order
        self.has_head = len(self.layers) - 1 in self.own_layers
        self.attention = AttentionHandler()
        # The layers whose class's forward the shadow has put inside an activation checkpoint.
        self.checkpointed_layers: set[nn.Module] = set()
        self._unknown_code = token_mixing.UnknownCode(self.root)
        # A replay runs no Python. So all the code must be known to do the same work at each step.
        has_all_layers = len(self.own_layers) == len(self.layers)
        has_user_code = self._unknown_code.is_present or torch_internals.has_global_forward_hooks()
        self.can_be_replayed = has_all_layers and not has_user_code
        sharding.attach(copies, self.layers if for_training else None)

    @property
    def scores_padded_rows(self) -> bool:
        """Whether ``score`` pads each row to the longest, and computes a shared prompt for each."""
        return bool(self.mixers) or self.general_reason is not None

    @property
    @abstractmethod
    def final_norm(self) -> Any:
        """The module between the layers and the head, where a model like Llama has it."""

    @abstractmethod
    def _run(self, tokens: Tensor, positions: Tensor, **arguments: Any) -> Tensor:
        """The model's own forward, from ``[1, t]`` to logits ``[1, t, v]``."""

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.name, self.vocab_size, self.placeholder_ids, self.image_limits)

    def keep_only(self, stage: stages.Stage) -> None:
        """Become one pipeline stage. The model stays as it is, and may be that stage already."""
        stage.cut_layers(self.root)
        self.own_layers = self.expected_layers = stages.own_layers(self.layers)
        self.has_head = len(self.layers) - 1 in self.own_layers
        self.can_be_replayed = False
        self.weights_of_stage = set(self.root.parameters()) - stage.unused_weights(self.root)
        self.weight_bytes = self._bytes_of(self.weights_of_stage)

    def describe(self, module: nn.Module) -> structure.Description | None:
        """What one of the shadow's modules computes, if it is of a kind that we know."""
        return None

    def describe_layer(self, layer: nn.Module) -> structure.DecoderLayer | None:
        """What one of ``layers`` computes, if it is built as Llama's are."""
        return None

    def trained_tower_weights(self) -> list[Tensor]:
        """Those that require a gradient, and get none from text."""
        return []

    def keep_router_logits(self) -> None:  # noqa: B027
        """Make the next ``hidden_states`` set ``router_logits``, if the model has experts."""

    def follow_gathered_weights(self) -> None:  # noqa: B027
        """Called in training once FSDP2 has gathered the weights outside the layers."""

    def logits(self, inputs: ModelInput, attend: Attend) -> Tensor:
        """``[k, v]``. A pipeline stage before the last gives its hidden states ``[t, e]``."""
        count = len(inputs.logit_indices)
        # Some heads, such as torchao's, fail on no tokens. So one goes through, and is dropped.
        wanted = inputs.logit_indices if count else slice(1)
        output = self._forward(inputs, attend, lambda hidden: hidden[:, wanted])
        return output[:count] if self.has_head else output

    def write_logits(self, inputs: ModelInput, attend: Attend, buffer: Tensor) -> Tensor:
        """``logits``, in the first lines of an fp32 ``buffer``."""
        self.logits_buffer = out = buffer[: len(inputs.logit_indices)]
        try:  # the copy is free, if the head has written them there
            return out.copy_(self.logits(inputs, attend))
        finally:
            self.logits_buffer = None

    def hidden_states(self, inputs: ModelInput, attend: Attend) -> tuple[Tensor, Head]:
        """The head's input ``[k, e]``, and a function from any rows of that to their logits.

        The function is this shadow without its layers, so whatever the model does after the
        projection, such as a soft cap, is still done by its own code. This uses the shadow up.
        """
        captured: list[Tensor] = []

        def capture(hidden: Tensor) -> Tensor:
            # Plain indexing would sum a repeated token's gradients in an order that varies.
            captured.append(hidden[0].index_select(0, inputs.logit_indices))
            return hidden[:, :1]

        def to_logits(hidden: Tensor) -> Tensor:
            with self._changing_head_input(lambda _: hidden[None]):
                return self._run(inputs.tokens[None, :1], inputs.positions[None, :1]).squeeze(0)

        with self._then_skipping_layers():
            self._forward(inputs, attend, capture)
        return captured.pop(), to_logits

    def prepare_to_compile(self) -> None:
        """Make ``all_logits`` traceable, or refuse. Another shadow must keep watch on the hooks."""
        self._unknown_code.stop_watching_hooks()

    def all_logits(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """``[t, v]``, with none of the checks of ``logits``, so that a compiler can trace it."""
        self.attention.attend, self.attention.layers_run = attend, []
        return self._run(tokens[None], positions[None])[0]

    def require_no_token_mixing(self) -> None:
        """Refuse the model if code that we do not know lets tokens meet outside attention."""
        if not (names := self._unknown_code.take_new()):
            return
        # Both inputs hold the token 7 at position 7, in different places among different tokens.
        ids = torch.arange(8, device=self.device)
        other_ids = torch.where(ids == 3, 7, ids + 8)
        first = self._probe(ModelInput(ids % self.vocab_size, ids, ids[7:]))
        second = self._probe(ModelInput(other_ids % self.vocab_size, ids.roll(4), ids[3:4]))
        if token_mixing.differ(first, second, self.dtype):
            raise ModelError(
                f"{self.name} is not supported, because a token's logits depend on its neighbours "
                f"outside attention, or on its place in the batch. Look at {', '.join(names)}."
            )

    def trust_unknown_code(self) -> None:
        """Leave out the probe of ``require_no_token_mixing``, as the caller makes its own."""
        self._unknown_code.stop_watching_hooks()
        self._unknown_code.take_new()

    def close(self) -> None:
        """Let go of the cache now, even if a traceback still holds the shadow."""
        vars(self.attention).pop("attend", None)
        self.attention.mix = self.attention.route = None

    def _bytes_of(self, weights: Iterable[Any]) -> int:
        """Their size in a forward, for which FSDP2 may cast them to another dtype."""
        return sum(x.numel() * self.sharding.compute_dtype(x).itemsize for x in weights)

    @contextmanager
    def _then_skipping_layers(self) -> Iterator[None]:
        """After the forward in this block, the shadow's forwards run no layer."""
        yield
        del self.layers[:]

    @torch.no_grad()
    def _probe(self, inputs: ModelInput) -> Tensor:
        """The output for the one wanted token, when no token attends to another."""

        def made_up_hidden_states(like: Tensor) -> Tensor:
            features = torch.arange(like.shape[-1], device=like.device)
            return (inputs.tokens[None, :, None] * features).sin().to(like.dtype)

        real_receive, self.receive_hidden = self.receive_hidden, made_up_hidden_states
        inputs = replace(inputs, mix=token_mixing.mix_each_alone)
        output = self.logits(inputs, token_mixing.attend_to_self_only)
        self.receive_hidden = real_receive
        return output if self.has_head else output[inputs.logit_indices]

    def _forward(
        self, inputs: ModelInput, attend: Attend, select: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Run the model, with a head that reads ``select`` of the last hidden states."""
        handler = self.attention
        handler.attend, handler.mix, handler.route = attend, inputs.mix, inputs.route
        handler.layers_run = []
        stage_input = stages.receiving_input(self.layers, self.own_layers[0], self.receive_hidden)
        try:
            with self._changing_head_input(select), stage_input:
                tokens, positions = inputs.tokens[None], inputs.positions[None]
                output = self._run(tokens, positions, **inputs.arguments)[0]
        except stages.EndOfStage as end:
            output = end.hidden[0]
        if problem := self._problem_with_forward(output):
            raise ModelError(problem)
        self.require_no_token_mixing()  # only by running does a hook show that it changes a value
        # A checkpointed layer runs again in the backward pass.
        handler.attend, handler.mix, handler.route = attend, inputs.mix, inputs.route
        return output

    def _problem_with_forward(self, output: Tensor) -> str | None:
        if self.has_head and not self.scalar and output.shape[-1] != self.vocab_size:
            return (
                f"the output layer of this {self.name} does not have one logit for each of its "
                f"{self.vocab_size} tokens. Is it a reward or value model?"
            )
        if self.attention.layers_run != self.expected_layers:
            return (
                f"{self.name} is not supported as it is set up: each of its "
                f"{len(self.expected_layers)} layers must call the library's attention once, and "
                f"the calls came from layers {self.attention.layers_run}"
            )
        return None

    @contextmanager
    def _changing_head_input(self, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        def hook(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            return change(args[0])

        with self.head.register_forward_pre_hook(hook, prepend=True):
            yield


def _end_ids(model: nn.Module) -> list[int]:
    """The ids at which transformers' ``generate`` would stop this model."""
    ids = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    if ids is None:
        return []
    return [int(index) for index in ids] if isinstance(ids, list | tuple) else [int(ids)]


def _pad_ids(model: Any) -> list[int]:
    config = getattr(model, "config", None) or getattr(model, "transformers_config", None)
    generation_config = getattr(model, "generation_config", None)
    configs = config, getattr(config, "text_config", None), generation_config
    return [x for each in configs if (x := getattr(each, "pad_token_id", None)) is not None]
