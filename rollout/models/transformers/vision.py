"""Runs a model's own vision tower, and hands the features to its own forward.

transformers' forwards take encoded images as ``mm_encoder_outputs``, and put them in the place of
the placeholders, at whichever layers they enter.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from cachetools import LRUCache
from torch import Tensor

from rollout.internals.torch import map_tensors, tensors_in
from rollout.models.images import Image, Inputs, Place, images_in, places_in
from rollout.models.layout import Block, ImageInput, Layout, Piece
from rollout.models.transformers.listed import text_config
from rollout.models.transformers.towers import vision_holder

Features = Any  # the output of ``get_image_features``
_KEPT_BYTES = 2**30  # of the latest images' features. They wait in the host's memory
_KEPT_SIZES = 1024
_UNUSED_FEATURES = ("last_hidden_state", "hidden_states", "attentions")

_of_frozen_towers: ContextVar[LRUCache[Any, Features] | None] = ContextVar("features", default=None)


@contextmanager
def frozen_towers() -> Iterator[None]:
    """In the block, no gradient reaches a tower or its projector, and the caller changes neither.

    So an image's features serve generation, the reference and the update alike.
    """
    token = _of_frozen_towers.set(_new_cache())
    try:
        yield
    finally:
        _of_frozen_towers.reset(token)


def are_towers_frozen() -> bool:
    return _of_frozen_towers.get() is not None


class TowerVision:
    """The ``Vision`` of a transformers model.

    Args:
        decoder: The shadow's copy of the model.
        tower_id: What identifies the tower, if the features are known to depend on it alone.
    """

    def __init__(
        self, decoder: Any, device: torch.device, dtype: torch.dtype, tower_id: int | None
    ) -> None:
        self._model, self._device, self._tower_id = vision_holder(decoder), device, tower_id
        self._dtype = dtype
        self._two_way_layers = _two_way_layers(decoder)
        self._has_axes = hasattr(self._model, "get_rope_index")
        self._by_size: LRUCache[Any, Inputs] = LRUCache(_KEPT_SIZES)
        kept = _of_frozen_towers.get()
        self._features = _new_cache() if kept is None or tower_id is None else kept

    def layout(self, tokens: Sequence[int]) -> Layout | None:
        if not (places := places_in(tokens)):
            return None
        shifts = np.zeros((1, 1), np.int64)
        if self._has_axes:  # one more token shows how the text goes on
            shifts = self._positions([*tokens, 0]) - np.arange(len(tokens) + 1)
        return Layout(places, shifts, _runs(places) if self._two_way_layers else [])

    def inputs(self, pieces: Sequence[Piece]) -> ImageInput | None:
        shown: list[tuple[Image, np.ndarray]] = []  # with those of its features that are needed
        blocks, offset = [], 0
        for index, (layout, start, end) in enumerate(pieces):
            for image, indices in layout.places if layout else ():
                if len(own := np.flatnonzero((start <= indices) & (indices < end))):
                    shown.append((image, own))
            for block in layout.blocks if layout else ():
                if own_tokens := range(max(block.start, start), min(block.stop, end)):
                    moved = (x + offset - start for x in (own_tokens.start, own_tokens.stop))
                    blocks.append(Block(range(*moved), index, block.stop))
            offset += end - start
        arguments: dict[str, Any] = {}
        if shown:
            sizes = np.cumsum([0, *(image.tokens for image, _ in shown)])
            rows = np.concatenate([at + own for at, (_, own) in zip(sizes, shown, strict=False)])
            features = self._joined([image for image, _ in shown])
            arguments["mm_encoder_outputs"] = {"image": _cut(features, self._on_device(rows))}
        if (axes := max(len(x.layout.shifts) if x.layout else 1 for x in pieces)) > 1:
            positions = np.hstack([_positions_of(piece, axes) for piece in pieces])
            arguments["position_ids"] = self._on_device(positions)[:, None]
        return ImageInput(arguments, blocks, self._two_way_layers) if arguments else None

    def arguments_for_rows(self, rows: Sequence[Sequence[int]]) -> dict[str, Any]:
        """For the general path: all but the ids of a forward on rows of one length."""
        if not (images := [image for row in rows for image in images_in(row)]):
            return {}
        tensors = self._descriptions(rows)
        if self._has_axes:  # row by row, as HunYuan numbers the images of a whole batch
            positions = np.broadcast_arrays(*map(self._positions, rows))
            tensors["position_ids"] = torch.from_numpy(np.stack(positions, axis=1))
        on_device = {name: x.to(self._device) for name, x in tensors.items()}
        return on_device | {"mm_encoder_outputs": {"image": self._joined(images)}}

    def _positions(self, tokens: Sequence[int]) -> np.ndarray:
        """``[axes, s]``, or ``[1, s]`` without an image."""
        if not (inputs := self._descriptions([tokens])):
            return np.arange(len(tokens))[None]
        ids, index = torch.tensor([tokens], device="cpu"), self._model.get_rope_index
        inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return index(**_taken_by(index, inputs))[0][:, 0].numpy()

    def _descriptions(self, rows: Sequence[Sequence[int]]) -> Inputs:
        """What the processor would say of these rows' images, such as their grids and places."""
        per_token: Inputs = {}
        per_image: dict[str, list[Tensor]] = {}
        places = ((line, place) for line, row in enumerate(rows) for place in places_in(row))
        for line, (image, indices) in places:
            inputs = dict(self._description(image))
            ids = inputs.pop("input_ids")
            first = int((ids[0] == image.token_id).nonzero()[0])
            for name, x in inputs.items():
                if x.shape != ids.shape:
                    per_image.setdefault(name, []).append(x)
                elif name != "attention_mask":  # the kind of each token. The last is text
                    whole = per_token.setdefault(name, x[:, -1:].repeat(len(rows), len(rows[0])))
                    own = (x[0] != x[0, -1]).nonzero()[:, 0]
                    whole[line, own - first + indices[0]] = x[0, own]
        return per_token | {name: _stacked(parts) for name, parts in per_image.items()}

    def _description(self, image: Image) -> Inputs:
        """Its inputs without the pixels, which its size decides."""
        if (key := (image.settings, image.file.size)) not in self._by_size:
            self._by_size[key] = {
                name: x
                for name, x in image.inputs().items()
                if x.ndim <= 2 and not x.is_floating_point() and "pixel" not in name
            }
        return self._by_size[key]

    def _joined(self, images: Sequence[Image]) -> Features:
        """As if the tower had read all these in one call."""
        by_image = {image: self._encoded(image) for image in dict.fromkeys(images)}
        parts = [by_image[image] for image in images]
        return _changed(parts, _concatenated)

    def _encoded(self, image: Image) -> Features:
        """An image is read alone, so its features depend on no other."""
        casts = torch.is_autocast_enabled(self._device.type)
        key = image.file.digest, image.settings, self._tower_id, casts
        if (features := self._features.get(key)) is not None:
            return map_tensors(lambda x: x.to(self._device), features)
        encode = self._model.get_image_features
        inputs = as_model_takes(_taken_by(encode, image.inputs()), self._device, self._dtype)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not are_towers_frozen()):
            output = encode(**inputs, return_dict=True)
        features = type(output)(**{k: x for k, x in output.items() if k not in _UNUSED_FEATURES})
        has_gradient = any(x.requires_grad for x in tensors_in(features))
        if not has_gradient and _bytes_of(features) < _KEPT_BYTES:
            self._features[key] = map_tensors(Tensor.cpu, features)
        return features

    def _on_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device, non_blocking=True)


def as_model_takes(inputs: Inputs, device: torch.device, dtype: torch.dtype) -> Inputs:
    return {k: x.to(device, dtype if x.is_floating_point() else None) for k, x in inputs.items()}


def _two_way_layers(decoder: Any) -> set[int]:
    """Gemma 3's are all, and those of some Gemma 4 models are the ones with a window."""
    config = text_config(decoder)
    if decoder.config.model_type == "gemma3":
        return set(range(config.num_hidden_layers))
    if getattr(config, "use_bidirectional_attention", None) == "vision":
        return {i for i, kind in enumerate(config.layer_types) if kind == "sliding_attention"}
    return set()


def _runs(places: Sequence[Place]) -> list[range]:
    """Of placeholders that follow each other."""
    indices = np.concatenate([place.indices for place in places])
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return [range(run[0], run[-1] + 1) for run in runs]


def _positions_of(piece: Piece, axes: int) -> np.ndarray:
    """``[axes, c]``."""
    indices = np.arange(piece.start, piece.end)
    shifts = piece.layout.shifts.take(indices, axis=1, mode="clip") if piece.layout else 0
    return np.broadcast_to(indices + shifts, (axes, len(indices)))


def _cut(features: Features, rows: Tensor) -> Features:
    """Those of some placeholders, in the form of one image's."""

    def chosen(parts: Sequence[Any]) -> Any:
        values = torch.cat([x.reshape(-1, x.shape[-1]) for x in _as_list(parts[0])])
        values = values.index_select(0, rows)
        if isinstance(parts[0], Tensor):
            return values.view(*[1] * (parts[0].ndim - 2), *values.shape)
        return [values]

    return _changed([features], chosen)


def _changed(outputs: Sequence[Features], change: Callable[[Sequence[Any]], Any]) -> Features:
    """One output. ``change`` gets the outputs' features for each layer at which some enter."""
    fields = {"pooler_output": change([x.pooler_output for x in outputs])}
    if outputs[0].get("deepstack_features") is not None:
        layers = zip(*(x.deepstack_features for x in outputs), strict=True)
        fields["deepstack_features"] = list(map(change, layers))
    return type(outputs[0])(**{**outputs[0], **fields})


def _concatenated(parts: Sequence[Any]) -> Any:
    """Each is a tensor, or a list with one for each image."""
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else list(chain(*parts))


def _as_list(features: Any) -> Sequence[Tensor]:
    return [features] if isinstance(features, Tensor) else features


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    width = max(x.shape[-1] for x in parts)
    return torch.cat([F.pad(x, (0, width - x.shape[-1])) if x.ndim > 1 else x for x in parts])


def _taken_by(function: Callable[..., Any], inputs: Inputs) -> Inputs:
    return {name: x for name, x in inputs.items() if name in inspect.signature(function).parameters}


def _new_cache() -> LRUCache[Any, Features]:
    return LRUCache(_KEPT_BYTES, _bytes_of)


def _bytes_of(features: Features) -> int:
    return sum(x.nbytes for x in tensors_in(features))
