"""One pipeline stage of a model: its own layers, with placeholders for those of other stages.

The model's own forward still runs, so each layer gets the arguments that belong to its index.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from rollout.errors import InputError, ModelTypeError

Receive = Callable[[Tensor], Tensor]  # the previous stage's output, given a tensor of its shape

# The head's work per weight, beside a layer's. It runs for sampled tokens, and not for prompts.
_HEAD_COST = 0.5
TOWER_WORDS = ("vision", "visual", "image", "audio", "multi_modal")
# What a placeholder returns. Some families pass a layer's output on to the next layer, and some
# its first item. This list is its own first item, so it survives any number of either.
_NO_OUTPUT: list[Any] = []
_NO_OUTPUT += [_NO_OUTPUT, None]


class EndOfStage(Exception):
    """Ends the forward of a stage that is not the last."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden  # [1, t, e]


class LayerPlaceholder(nn.Module):
    """Stands in for a layer that another stage holds."""

    def __init__(self, *, is_later_stage: bool) -> None:
        super().__init__()
        self.is_later_stage = is_later_stage

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Any:
        if self.is_later_stage:
            raise EndOfStage(hidden)
        return _NO_OUTPUT


class LayerChoice(Protocol):
    """Some of a model's layers, such as those of one stage."""

    def cut_layers(self, model: nn.Module) -> None:
        """Remove the other layers from ``model``, whose weights need not be loaded."""


@dataclass(frozen=True)
class Stage:
    index: int
    count: int

    def cut_layers(self, model: nn.Module) -> None:
        layers = layers_of(model)
        if len(own_layers(layers)) < len(layers):  # it has been cut already
            return
        if self.count > len(layers):
            raise InputError(
                f"pipeline_stages is {self.count}, and the model has only {len(layers)} layers"
            )
        layer_size = sum(weight.numel() for weight in layers.parameters()) / len(layers)
        embedding, _ = _embedding_and_head(model)
        work = len(layers) + _HEAD_COST * embedding.weight.numel() / layer_size  # in layers

        def first_layer(stage: int) -> int:
            stages_left = self.count - stage  # each of which needs a layer
            return min(round(work * stage / self.count), len(layers) - stages_left)

        start, end = first_layer(self.index), first_layer(self.index + 1)
        for index in (*range(start), *range(end, len(layers))):
            layers[index] = LayerPlaceholder(is_later_stage=index >= end)

    def drop_unused_weights(self, model: nn.Module) -> None:
        """Free the embedding and the head where this stage has no use for them. Shapes stay."""
        for weight in self.unused_weights(model):
            weight.data = weight.new_zeros(()).expand(weight.shape)

    def unused_weights(self, model: nn.Module) -> set[Tensor]:
        """The embedding's and the head's, where this stage has no use for them."""
        embedding, head = _embedding_and_head(model)
        needed = set()
        if self.index == 0:
            needed.add(embedding.weight)
        if self.index == self.count - 1:
            needed.add(head.weight)
        return {embedding.weight, head.weight} - needed


def is_dropped(weight: Tensor) -> bool:
    """Whether ``Stage.drop_unused_weights`` has freed it."""
    return weight.numel() > 1 and not any(weight.stride())


def layers_of(model: nn.Module) -> nn.ModuleList:
    """The longest list of modules outside any other list, and outside a vision or audio tower."""
    if lists := list(_outermost_lists(model)):
        return max(lists, key=len)
    raise ModelTypeError(f"{type(model).__name__} has no list of layers")


def is_tower(name: str) -> bool:
    """Whether the name says that it serves images or sound. ``towers`` also finds a projector."""
    return any(word in name for word in TOWER_WORDS)


def _outermost_lists(module: nn.Module) -> Iterator[nn.ModuleList]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            yield child
        elif not is_tower(name):
            yield from _outermost_lists(child)


def own_layers(layers: nn.ModuleList) -> list[int]:
    """The indices of the layers that are no placeholders."""
    return [index for index, layer in enumerate(layers) if not isinstance(layer, LayerPlaceholder)]


@contextmanager
def receiving_input(layers: nn.ModuleList, first: int, receive: Receive | None) -> Iterator[None]:
    """Make the stage's ``first`` layer read what ``receive`` gives, on any stage but the first."""
    if first == 0:
        yield
        return
    assert receive is not None
    embeddings: list[Tensor] = []  # they have the shape of the hidden states

    def remember_embeddings(_: nn.Module, args: tuple[Any, ...]) -> None:
        embeddings.append(args[0])

    def replace_input(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return receive(embeddings.pop()), *args[1:]

    with (
        layers[0].register_forward_pre_hook(remember_embeddings, prepend=True),
        layers[first].register_forward_pre_hook(replace_input, prepend=True),
    ):
        yield


def _embedding_and_head(model: Any) -> tuple[Any, Any]:
    """The two modules, which may share a weight."""
    if hasattr(model, "tok_embeddings"):  # torchtune
        is_tied = not isinstance(model.output, nn.Module)
        return model.tok_embeddings, model.tok_embeddings if is_tied else model.output
    return model.get_input_embeddings(), model.get_output_embeddings()


def linear_layers(root: nn.Module) -> dict[str, Any]:
    return {
        path: module
        for path, module in root.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D", "Linear4bit")
    }
