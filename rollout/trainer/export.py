"""The trained policy, in the format that transformers' ``from_pretrained`` reads."""

import copy
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from rollout import hub
from rollout.distributed.fsdp import Sharding
from rollout.distributed.ranks import ALONE, Ranks, run_on_first
from rollout.errors import InputError
from rollout.files import new_folder, remove_folder
from rollout.internals.bitsandbytes import is_4bit
from rollout.internals.transformers import choose_attention_for_fp32
from rollout.kernels.modes import default_dtype
from rollout.models import library_of
from rollout.models.copying import copy_tree
from rollout.models.transformers.listed import REMOTE_CODE
from rollout.trainer import export_check

_DRAFT = "epoch_draft"  # torchtune's checkpointer writes to epoch_N. A real N may hold results


@dataclass(frozen=True)
class Exporter:
    tokenizer: Any
    checkpointer: Any = None  # the policy's, if it has one
    keeps_policy: bool = True  # or else it is moved to the CPU, and its adapters are merged
    is_as_loaded: bool = False  # whether its frozen weights are surely those of its name

    def export(
        self,
        policy: nn.Module,
        path: Path,
        sample_tokens: list[int],
        stop_tokens: Sequence[int],
        ranks: Ranks = ALONE,
    ) -> None:
        """Write the policy to ``path``, and compare the two on ``sample_tokens``.

        Every rank must call this, and the first one writes.
        """
        whole: Any = policy
        if (sharding := Sharding(policy)).is_sharded:
            copied = copy_tree(policy, for_training=False)
            whole = sharding.gather_to_cpu(copied, keep=ranks.is_first)
        elif self.keeps_policy:
            whole = _copy_on_cpu(policy)
        tokens = sample_tokens[-export_check.MAX_TOKENS :]
        run_on_first(lambda: self._write_and_check(whole, path, tokens, stop_tokens), ranks)

    def _write_and_check(
        self, policy: Any, path: Path, tokens: list[int], stops: Sequence[int]
    ) -> None:
        library = library_of(policy)
        names_base = hasattr(policy, "merge_and_unload") and (
            self.is_as_loaded or library.export.has_its_sources_weights(policy.get_base_model())
        )
        policy.to("cpu")
        for module in policy.modules():  # the checks below run on the CPU
            if isinstance(config := vars(module).get("config"), PretrainedConfig):
                choose_attention_for_fp32(config)
        if any(map(is_4bit, policy.modules())):
            policy = library.export.dequantised(policy)
        export_check.restore_fp32_buffers(policy)
        if library.training.has_adapters(policy):
            policy.to(torch.float32)  # in bf16, the sum would round most of an adapter away
        expected = export_check.predictions_unless_diverged(policy, tokens)
        with new_folder(path, path.with_name(_DRAFT)) as draft:
            source = library.export.save(policy, draft, self.checkpointer)
            _record_dtype(draft / "config.json", policy)
            _record_stop_tokens(draft, stops)
            if hasattr(self.tokenizer, "save_pretrained"):
                self.tokenizer.save_pretrained(draft)
            elif source:  # torchtune's tokenizers cannot save themselves
                hub.tokenizer(source).save_pretrained(draft)
            if (draft / "adapter").exists() and not names_base:
                library.export.name_no_base(draft / "adapter")
            error = export_check.difference(expected, _read_back(draft, policy, tokens))
            if not error <= export_check.TOLERANCE:
                kept = path.with_name(f"{path.name}_unverified")
                remove_folder(kept)
                draft.rename(kept)
                raise InputError(
                    f"the exported policy is {error:.3g} nats off the trained one, so it is in "
                    f"{kept} and not in {path}. Does the config.json beside the first weights "
                    "describe the model that policy_model builds? The checkpoints are intact."
                )


def _copy_on_cpu(policy: nn.Module) -> nn.Module:
    """A GPU may have no room for a second copy of the weights."""
    weights = {
        id(weight): nn.Parameter(weight.detach().to("cpu", copy=True), weight.requires_grad)
        for weight in policy.parameters()
        if type(weight) is nn.Parameter  # a quantised weight copies itself
    }
    return copy.deepcopy(policy, memo=weights)


def _read_back(folder: Path, policy: nn.Module, tokens: list[int]) -> Tensor:
    """The predictions of the saved policy, loaded as its user would load it."""
    if not (folder / "config.json").exists():
        with library_of(policy).export.with_saved_weights(policy, folder):
            return export_check.predictions(policy, tokens)
    is_remote_code = type(getattr(policy, "config", None)).__module__.startswith(REMOTE_CODE)
    with default_dtype(next(policy.parameters()).dtype):
        loaded = hub.transformers_model(str(folder), trust_remote_code=is_remote_code)
    export_check.restore_fp32_buffers(loaded)
    return export_check.predictions(loaded, tokens)


def _record_dtype(path: Path, policy: nn.Module) -> None:
    """transformers loads in the config's dtype. A source's bf16 would round fp32 training away."""
    if path.exists():
        config = json.loads(path.read_bytes())
        dtype = str(next(policy.parameters()).dtype).removeprefix("torch.")
        config["dtype"] = dtype
        if "torch_dtype" in config:
            config["torch_dtype"] = dtype
        path.unlink()  # a copy keeps its source's permissions
        path.write_text(json.dumps(config, indent=2))


def _record_stop_tokens(folder: Path, stop_tokens: Sequence[int]) -> None:
    """transformers' ``generate`` must stop where training did, as well as where it would have."""
    path = folder / "generation_config.json"
    if not (folder / "config.json").exists():
        return
    settings = json.loads((path if path.exists() else folder / "config.json").read_bytes())
    if not path.exists():
        settings = {k: settings.get(k) for k in ("bos_token_id", "eos_token_id", "pad_token_id")}
    ends = settings.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
    if further := [token for token in stop_tokens if token not in ends]:
        settings.pop("_from_model_config", None)  # which would let the model's config override it
        path.unlink(missing_ok=True)  # a copy keeps its source's permissions
        path.write_text(json.dumps(settings | {"eos_token_id": ends + further}, indent=2))
