"""Saves a trained transformers model, with what it needs of the files that it came from."""

import json
import re
import shutil
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.utils import cached_file

from rollout.models.copying import named_weights
from rollout.models.transformers.towers import towers

_PROCESSOR_FILES = (
    "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json",
)  # fmt: skip
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PEFTS_NAMES = re.compile(r"\.(?:base_layer|original_module)\b")


def has_transformers_config(policy: nn.Module, checkpointer: Any) -> bool:
    return True


def save(policy: Any, folder: Path, checkpointer: Any) -> str | None:
    """Returns the name that it was loaded from. Its adapters are merged, and also saved apart."""
    if hasattr(policy, "merge_and_unload"):
        policy.save_pretrained(folder / "adapter", save_embedding_layers=False)
        policy = _merge_peft(policy)
    policy.save_pretrained(folder)
    _copy_processor_files(policy, folder)
    _copy_prediction_heads(policy.config, folder)
    return policy.name_or_path


def dequantised(policy: Any) -> Any:
    """The adapters on plain layers with the 4-bit values. A merge into 4 bits would lose them."""
    import peft

    adapters = peft.get_peft_model_state_dict(policy, save_embedding_layers=False)
    config = policy.active_peft_config
    base = policy.unload().dequantize(torch.float32)
    plain = peft.get_peft_model(base, config)
    peft.set_peft_model_state_dict(plain, adapters)
    return plain


def _merge_peft(policy: Any) -> Any:
    """If the head and the embedding share a weight, an adapter on one must not change the other."""
    was_tied = getattr(policy.config, "tie_word_embeddings", False)
    head = policy.get_output_embeddings()
    head = getattr(head, "base_layer", head)
    if was_tied and type(head) is nn.Linear:
        head.weight = nn.Parameter(head.weight.detach().clone())
    with warnings.catch_warnings():  # they are tied again below, if they are still equal
        warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")
        merged = policy.merge_and_unload()
    if was_tied:
        head, embedding = merged.get_output_embeddings(), merged.get_input_embeddings()
        merged.config.tie_word_embeddings = torch.equal(head.weight, embedding.weight)
        if merged.config.tie_word_embeddings:
            head.weight = embedding.weight
    return merged


def _copy_processor_files(model: Any, folder: Path) -> None:
    """A checkpoint with a vision tower needs them to read images."""
    if model.name_or_path and towers(model):
        for name in _PROCESSOR_FILES:
            with suppress(OSError):  # the source has no such file
                shutil.copyfile(cached_file(model.name_or_path, name), folder / name)


def _copy_prediction_heads(config: Any, folder: Path) -> None:
    """The layers for multi-token prediction, which the config counts and transformers skips."""
    layers = getattr(config.get_text_config(), "num_hidden_layers", None)

    def is_wanted(key: str) -> bool:
        layer = re.match(r"model\.(?:language_model\.)?layers\.(\d+)\.", key)
        is_after_the_last = bool(layer and layers and int(layer[1]) >= layers)
        return is_after_the_last or bool(re.search(r"(?:^|\.)(?:mtp|nextn)", key))

    exported, heads = _files_by_key(str(folder)), {}
    for key, file in _files_by_key(config.name_or_path).items():
        if key not in exported and is_wanted(key):
            with safe_open(cached_file(config.name_or_path, file), "pt") as tensors:
                heads[key] = tensors.get_tensor(key)
    if not heads:
        return
    last = max(exported.values())
    tensors = {key: x.clone() for key, x in load_file(folder / last).items()} | heads
    save_file(tensors, folder / last, metadata={"format": "pt"})
    if (folder / _INDEX).exists():
        index = json.loads((folder / _INDEX).read_bytes())
        index["weight_map"] |= dict.fromkeys(heads, last)
        index["metadata"]["total_size"] += sum(x.nbytes for x in heads.values())
        (folder / _INDEX).write_text(json.dumps(index, indent=2))


def has_its_sources_weights(base: Any) -> bool:
    """Whether the model under some adapters is what ``from_pretrained`` gives for its name."""
    quantisation = getattr(base.config, "quantization_config", None)
    options = {"quantization_config": quantisation, "dtype": base.dtype} if quantisation else {}
    try:
        source = type(base).from_pretrained(base.name_or_path, **options)
    except (OSError, ValueError, RuntimeError):  # it has no source, or that has changed
        return False
    frozen = named_weights(base, trained=False)
    ours = {_PEFTS_NAMES.sub("", name): x for name, x in frozen.items()}

    def is_same(ours: Any, theirs: Any) -> bool:
        if hasattr(ours, "quant_state"):  # devices round to 4 bits differently, but scale alike
            ours, theirs = ours.quant_state.absmax, theirs.quant_state.absmax
        return torch.equal(ours, theirs.to(ours))

    return all(is_same(ours[name], x) for name, x in source.named_parameters() if name in ours)


def name_no_base(adapter_folder: Path) -> None:
    path = adapter_folder / "adapter_config.json"
    config = json.loads(path.read_bytes()) | {"base_model_name_or_path": None}
    path.write_text(json.dumps(config, indent=2))
    (adapter_folder / "README.md").unlink(missing_ok=True)  # its card names the base too


def _files_by_key(source: str) -> dict[str, str]:
    if source:
        with suppress(OSError):  # it has no such file
            return json.loads(Path(cached_file(source, _INDEX)).read_bytes())["weight_map"]
        with suppress(OSError), safe_open(cached_file(source, _WEIGHTS), "pt") as tensors:
            return dict.fromkeys(tensors.keys(), _WEIGHTS)
    return {}
