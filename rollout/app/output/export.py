"""The trained policy, in the format that transformers' ``from_pretrained`` reads."""

import copy
import json
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torchtune import training
from torchtune.models.convert_weights import tune_to_hf
from torchtune.modules import TransformerDecoder, peft
from transformers import GenerationConfig, PretrainedConfig

from rollout import hub
from rollout.app.output import export_check, source_files
from rollout.distributed.fsdp import Sharding
from rollout.distributed.groups import Group, run_on_first
from rollout.errors import InputError
from rollout.internals.bitsandbytes import is_4bit
from rollout.internals.torch import name_without_checkpoint_wrappers
from rollout.internals.transformers import choose_attention_for_fp32
from rollout.models.copying import copy_tree
from rollout.models.transformers.listed import REMOTE_CODE
from rollout.train import atomic

# torchtune's checkpointer writes to output_dir/epoch_N, and a real N may hold the user's results.
_DRAFT_EPOCH = "draft"


def has_transformers_config(policy: nn.Module, checkpointer: Any) -> bool:
    """A torchtune model does not know its transformers config, unless it was loaded from one."""
    return (
        not isinstance(policy, TransformerDecoder)
        or isinstance(checkpointer, training.FullModelHFCheckpointer)
        or hasattr(policy, "transformers_config")
    )


@dataclass(frozen=True)
class Exporter:
    tokenizer: Any
    checkpointer: Any  # the policy's, if it has one
    sample_tokens: list[int]  # on which the export is compared with the trained policy
    stop_tokens: Sequence[int]  # of training
    keeps_policy: bool = False  # whether the caller goes on using it
    is_as_loaded: bool = False  # whether its frozen weights are surely those of its name

    def export(self, policy: nn.Module, path: Path, group: Group) -> None:
        """Write the policy to ``path``. Every rank must call this, and the first one writes.

        Without ``keeps_policy``, it is moved to the CPU and its adapters are merged.
        """
        whole: Any = policy
        if (sharding := Sharding(policy)).is_sharded:
            copied = copy_tree(policy, for_training=False)
            whole = sharding.gather_to_cpu(copied, keep=group.is_first)
        elif self.keeps_policy:
            whole = _copy_on_cpu(policy)
        run_on_first(lambda: self._write_and_check(whole, path), group)

    def _write_and_check(self, policy: Any, path: Path) -> None:
        names_base = hasattr(policy, "merge_and_unload") and (
            self.is_as_loaded or source_files.has_its_sources_weights(policy.get_base_model())
        )
        policy.to("cpu")
        for module in policy.modules():  # the checks below run on the CPU
            if isinstance(config := vars(module).get("config"), PretrainedConfig):
                choose_attention_for_fp32(config)
        if any(map(is_4bit, policy.modules())):
            policy = _dequantised(policy)
        export_check.restore_fp32_buffers(policy)
        if hasattr(policy, "merge_and_unload") or peft.get_adapter_params(policy):
            policy.to(torch.float32)  # in bf16, the sum would round most of an adapter away
        tokens = self.sample_tokens[-export_check.MAX_TOKENS :]
        expected = export_check.predictions_unless_diverged(policy, tokens)
        with atomic.folder(path, path.with_name(f"epoch_{_DRAFT_EPOCH}")) as draft:
            self._write(policy, draft)
            if (draft / "adapter").exists() and not names_base:
                source_files.name_no_base(draft / "adapter")
            error = export_check.difference(expected, _read_back(draft, policy, tokens))
            if not error <= export_check.TOLERANCE:
                kept = path.with_name(f"{path.name}_unverified")
                atomic.remove(kept)
                draft.rename(kept)
                raise InputError(
                    f"the exported policy is {error:.3g} nats off the trained one, so it is in "
                    f"{kept} and not in {path}. Does the config.json beside the first weights "
                    "describe the model that policy_model builds? The checkpoints are intact."
                )

    def _write(self, policy: Any, folder: Path) -> None:
        source = None  # the name that the policy was loaded from
        if not isinstance(policy, TransformerDecoder):
            if hasattr(policy, "merge_and_unload"):
                policy.save_pretrained(folder / "adapter", save_embedding_layers=False)
                policy = _merge_peft(policy)
            policy.save_pretrained(folder)
            source = policy.name_or_path
            source_files.copy_processor_files(policy, folder)
            source_files.copy_prediction_heads(policy.config, folder)
        elif isinstance(self.checkpointer, training.FullModelHFCheckpointer):
            # This also copies the config and the tokenizer that lie beside the first weights.
            self.checkpointer.save_checkpoint({training.MODEL_KEY: _merged(policy)}, _DRAFT_EPOCH)
        elif config := copy.deepcopy(getattr(policy, "transformers_config", None)):
            sizes = config.num_attention_heads, config.num_key_value_heads, config.hidden_size
            _save_weights(tune_to_hf(_merged(policy), *sizes), folder)
            config.save_pretrained(folder)
            source = config.name_or_path
            with suppress(OSError):  # the source has none
                GenerationConfig.from_pretrained(source).save_pretrained(folder)
        else:
            _save_weights(_merged(policy), folder)
        _record_dtype(folder / "config.json", policy)
        _record_stop_tokens(folder, self.stop_tokens)
        if hasattr(self.tokenizer, "save_pretrained"):
            self.tokenizer.save_pretrained(folder)
        elif source:  # torchtune's tokenizers cannot save themselves
            hub.tokenizer(source).save_pretrained(folder)


def _copy_on_cpu(policy: nn.Module) -> nn.Module:
    """A GPU may have no room for a second copy of the weights."""
    weights = {
        id(weight): nn.Parameter(weight.detach().to("cpu", copy=True), weight.requires_grad)
        for weight in policy.parameters()
        if type(weight) is nn.Parameter  # a quantised weight copies itself
    }
    return copy.deepcopy(policy, memo=weights)


def _dequantised(policy: Any) -> Any:
    """The adapters on plain layers with the 4-bit values. A merge into 4 bits would lose them."""
    import peft as huggingface_peft

    adapters = huggingface_peft.get_peft_model_state_dict(policy, save_embedding_layers=False)
    config = policy.active_peft_config
    base = policy.unload().dequantize(torch.float32)
    plain = huggingface_peft.get_peft_model(base, config)
    huggingface_peft.set_peft_model_state_dict(plain, adapters)
    return plain


def _read_back(folder: Path, policy: nn.Module, tokens: list[int]) -> Tensor:
    """The predictions of the saved policy, loaded as its user would load it."""
    if (folder / "config.json").exists():
        is_remote_code = type(getattr(policy, "config", None)).__module__.startswith(REMOTE_CODE)
        with training.set_default_dtype(next(policy.parameters()).dtype):
            loaded = hub.transformers_model(str(folder), trust_remote_code=is_remote_code)
        export_check.restore_fp32_buffers(loaded)
        return export_check.predictions(loaded, tokens)
    # torchtune's own format has no description of the model, so the trained one takes its weights.
    policy.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    with peft.disable_adapter(policy):
        return export_check.predictions(policy, tokens)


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


def _merged(policy: nn.Module) -> dict[str, Tensor]:
    """A torchtune model's weights, with any adapters added to them."""
    weights = {name: weight.cpu() for name, weight in policy.state_dict().items()}
    for name, layer in policy.named_modules():
        if isinstance(layer, peft.DoRALinear) and layer.bias is not None:
            # Its forward scales the bias as it does the weight, and torchtune's merge does not.
            adapted = layer.weight + layer.scaling * layer.lora_b.weight @ layer.lora_a.weight
            key = f"{name_without_checkpoint_wrappers(name)}.bias"
            weights[key] = (layer.bias * layer.magnitude / adapted.norm(dim=1)).detach()
    for layer in policy.modules():
        if isinstance(layer, peft.LoRALinear | peft.DoRALinear):
            is_dora = isinstance(layer, peft.DoRALinear)
            scale = layer.scaling if is_dora else layer.alpha / layer.rank
            return peft.get_merged_lora_ckpt(weights, rank=1, alpha=scale)
    return weights


def _save_weights(weights: dict[str, Tensor], folder: Path) -> None:
    whole = {name: weight.contiguous() for name, weight in weights.items()}
    save_file(whole, folder / "model.safetensors", metadata={"format": "pt"})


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
