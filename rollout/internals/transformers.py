"""What we use of transformers that it does not promise to keep."""

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The names under which a forward takes its cache, and returns it.
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state", "past_buckets_states")

_STATE_TABLES = ("conv_states", "recurrent_states")  # of a cache layer, each a dict of tensors
_MERGEABLE_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


def set_attention_implementation(config: Any, name: str) -> None:
    """Models with this config call the function that ``AttentionInterface`` has under ``name``."""
    config._attn_implementation = name


@contextmanager
def keeping_attention_implementation(configs: Sequence[Any]) -> Iterator[None]:
    """Setting that of a config also sets that of each config inside it."""
    before = [getattr(config, "_attn_implementation", None) for config in configs]
    yield
    for config, name in zip(configs, before, strict=True):
        config._attn_implementation = name


def choose_attention_for_fp32(config: Any) -> None:
    """Flash attention takes no fp32, and flex attention would be compiled."""
    if config._attn_implementation not in (None, "eager", "sdpa"):
        config._attn_implementation = "eager"


def choose_experts_implementation(config: Any, name: str) -> None:
    """``batched_mm`` reads no value on the host, and ``eager`` takes weights of any layout."""
    config._experts_implementation = name


def return_only_logits(config: Any) -> None:
    config.return_dict = True
    config.output_attentions = config.output_hidden_states = False
    if getattr(config, "output_router_logits", False):
        config.output_router_logits = False


def weights_kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> set[Tensor]:
    """Those that ``from_pretrained`` leaves in fp32, such as DeepSeek-V3's routers."""
    kept = set[Tensor]()
    for module in model.modules():
        for pattern in module._get_dtype_plan(dtype) if hasattr(module, "_get_dtype_plan") else ():  # type: ignore[operator]
            search = re.compile(pattern.replace("*", ".*")).search
            named = module.named_parameters()
            kept |= {x for name, x in named if search(name.replace(".base_layer", ""))}
    return kept


def describe_config(config: Any) -> str:
    """A text that differs whenever two configs do."""
    return f"{config._attn_implementation} {config.to_dict()}"


def ignore_unexpected_weights(model_class: Any, pattern: str) -> None:
    """``from_pretrained`` will not warn of a checkpoint's spare weights whose names match."""
    model_class._keys_to_ignore_on_load_unexpected = [pattern]


def with_functions(function: Any, replacements: Mapping[str, Callable[..., Any]]) -> Any:
    """A copy of ``function`` that calls ``replacements`` for the global functions of those names.

    Each gets the function that it replaces as its first argument. The copy has no decorators.
    """
    if isinstance(function, nn.Module):  # how the kernels library wraps a function
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    function = inspect.unwrap(function)
    names = dict(function.__globals__)
    for name in set(function.__code__.co_names) & names.keys():
        if name in replacements:
            names[name] = partial(replacements[name], names[name])
        elif name == "causal_conv1d_forward":  # it calls the convolution's step
            names[name] = with_functions(names[name], replacements)
    new = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def extend_text_only_rule(mask_function: Any, length: int) -> None:
    """Let a mask's function be asked about ``length`` positions, if it knows that none is an image.

    A model with a vision tower looks each position up in a table, in which text is negative.
    """
    cells = zip(mask_function.__code__.co_freevars, mask_function.__closure__ or (), strict=True)
    for name, cell in cells:
        if name == "mask_functions":  # it combines others
            for inner in cell.cell_contents:
                extend_text_only_rule(inner, length)
        elif name == "block_sequence_ids" and (cell.cell_contents < 0).all():
            cell.cell_contents = cell.cell_contents[:, :1].expand(-1, length)


def states_of(layer: Any) -> dict[Any, Tensor]:
    """The states in a cache layer, each ``[b, ...]``."""
    return {
        (table, index): state
        for table in _STATE_TABLES
        for index, state in getattr(layer, table, {}).items()
        if state is not None
    }


def with_states(layer: Any, states: dict[Any, Tensor]) -> Any:
    """A copy of a cache layer that holds these very ``states``."""
    new = copy.copy(layer)
    for name, value in vars(layer).items():
        if isinstance(value, dict):
            setattr(new, name, dict(value))
    for (table, index), state in states.items():
        getattr(new, table)[index] = state
    return new


def merge_caches(parts: Sequence[tuple[Any, Tensor]], width: int) -> Any:
    """One cache with the given lines of each, padded or cut on the left to ``width`` tokens.

    It uses the parts up, a layer at a time, so that no second whole cache exists.
    """
    from transformers.cache_utils import DynamicCache

    caches, lines = zip(*parts, strict=True)
    kinds = {type(layer).__name__ for cache in caches for layer in cache.layers}
    if any(type(cache) is not DynamicCache for cache in caches) or kinds - _MERGEABLE_LAYERS:
        raise TypeError("only the layers of a plain DynamicCache can be merged")
    merged = copy.copy(caches[0])
    merged.layers = []
    for _ in range(len(caches[0].layers)):
        merged.layers.append(_merge_layers([x.layers.pop(0) for x in caches], lines, width))
    return merged


def _merge_layers(layers: Sequence[Any], lines: Sequence[Tensor], width: int) -> Any:
    def joined(tensors: Sequence[Tensor]) -> Tensor:
        chosen = [x.index_select(0, own) for x, own in zip(tensors, lines, strict=True)]
        return chosen[0] if len(chosen) == 1 else torch.cat(chosen)

    states = [states_of(layer) for layer in layers]
    merged = with_states(layers[0], {key: joined([x[key] for x in states]) for key in states[0]})
    if hasattr(merged, "cumulative_length_linear"):
        merged.cumulative_length_linear = torch.full_like(merged.cumulative_length_linear, width)
    if getattr(merged, "keys", None) is None:
        return merged
    kept = width
    if merged.is_sliding:
        merged.cumulative_length, kept = width, min(width, merged.sliding_window - 1)
    for name in ("keys", "values"):
        tensors = [getattr(layer, name) for layer in layers]
        setattr(merged, name, joined([_with_length(tensor, kept) for tensor in tensors]))
    return merged


def _with_length(tensor: Tensor, length: int) -> Tensor:
    """``[b, kv, s, d]``, cut or padded on the left to ``length`` tokens."""
    lacking = length - tensor.shape[-2]
    return F.pad(tensor, (0, 0, lacking, 0)) if lacking > 0 else tensor[..., -lacking:, :]


def with_marked_text(tokenizer: Any, chat: Any, kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """A template's inputs, whose control tokens a call with ``sanitize_control_tokens`` splits."""
    template = tokenizer.get_chat_template(None, kwargs.get("tools"))
    (chat,), _, _, kwargs = tokenizer._mark_chat_inputs(
        template, [chat], None, None, dict(kwargs), True, False
    )
    return chat, kwargs


def outside_marked_text(token: str) -> re.Pattern[str]:
    """Finds a token that the template itself wrote."""
    from transformers.processing_utils import _UNMARKED

    return re.compile(_UNMARKED + re.escape(token))
