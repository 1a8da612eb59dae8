"""Which parts of a transformers model read images or sound, and not text."""

import inspect
from typing import Any

from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from rollout.models.stages import is_tower, layers_of


def vision_holder(decoder: Any) -> Any:
    """The module that encodes images for a forward which takes them encoded, if there is one."""
    for module in (decoder.base_model, decoder):
        takes_features = "mm_encoder_outputs" in inspect.signature(module.forward).parameters
        if takes_features and hasattr(module, "get_image_features"):
            return module
    return None


def towers(decoder: Any) -> dict[str, Any]:
    """By their paths: the modules and weights beside the language model, such as a projector."""
    layers, found = layers_of(decoder), {}
    path = next(name for name, module in decoder.named_modules() if module is layers).split(".")
    parents = [decoder.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
    text_depth = max(i for i, x in enumerate(parents) if isinstance(x, PreTrainedModel))
    holder = vision_holder(decoder)
    for depth, parent in enumerate(parents):
        is_beside_text = depth < text_depth and parent is holder is not decoder
        for name, part in (*parent.named_children(), *parent.named_parameters(recurse=False)):
            if name != path[depth] and (is_beside_text or is_tower(name)):
                found[".".join([*path[:depth], name])] = part
    return found


def tower_weights(decoder: Any) -> list[Tensor]:
    parts = towers(decoder).values()
    return [
        x for part in parts for x in ([part] if isinstance(part, Tensor) else part.parameters())
    ]


def tower_modules(decoder: Any) -> list[nn.Module]:
    parts = towers(decoder).values()
    return [x for part in parts if isinstance(part, nn.Module) for x in part.modules()]


def tower_layers(decoder: Any) -> list[nn.Module]:
    return [x for x in tower_modules(decoder) if isinstance(x, GradientCheckpointingLayer)]
