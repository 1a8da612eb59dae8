"""What an export takes from, or says about, the files that a transformers model came from."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers.utils import cached_file

from rollout.models.stages import is_tower
from rollout.train.first_weights import frozen_weights, sum_of_bits

_PROCESSOR_FILES = (
    "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json",
)  # fmt: skip
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PEFTS_NAMES = re.compile(r"\.(?:base_layer|original_module)\b")


def copy_processor_files(model: Any, folder: Path) -> None:
    """A checkpoint with a vision tower needs them to read images."""
    if model.name_or_path and any(is_tower(name) for name, _ in model.named_parameters()):
        for name in _PROCESSOR_FILES:
            with suppress(OSError):  # the source has no such file
                shutil.copyfile(cached_file(model.name_or_path, name), folder / name)


def copy_prediction_heads(config: Any, folder: Path) -> None:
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
    ours = {_PEFTS_NAMES.sub("", name): x for name, x in frozen_weights(base).items()}

    def is_same(ours: Any, theirs: Any) -> bool:
        if hasattr(ours, "quant_state"):
            return sum_of_bits(ours) == sum_of_bits(theirs)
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
