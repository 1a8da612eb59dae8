"""The trained policy, in the format that transformers' ``from_pretrained`` reads.

It is read back, and compared with the trained one by what each predicts on a short text.
"""

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PretrainedConfig

from rollout import hub
from rollout.distributed.fsdp import Sharding
from rollout.distributed.ranks import ALONE, Ranks, run_on_first
from rollout.errors import Diverged, InputError
from rollout.files import new_folder, remove_folder
from rollout.internals.bitsandbytes import is_4bit
from rollout.internals.transformers import choose_attention_for_fp32
from rollout.kernels.modes import default_dtype
from rollout.models import library_of
from rollout.models.copying import copy_tree
from rollout.models.stages import layers_of
from rollout.models.transformers.listed import REMOTE_CODE

_DRAFT = "epoch_draft"  # torchtune's checkpointer writes to epoch_N. A real N may hold results
TOLERANCE = 1e-3  # nats
MAX_TOKENS = 48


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
        tokens = sample_tokens[-MAX_TOKENS:]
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
        restore_fp32_buffers(policy)
        if library.training.has_adapters(policy):
            policy.to(torch.float32)  # in bf16, the sum would round most of an adapter away
        expected = predictions_unless_diverged(policy, tokens)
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
            error = difference(expected, _read_back(draft, policy, tokens))
            if not error <= TOLERANCE:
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
            return predictions(policy, tokens)
    is_remote_code = type(getattr(policy, "config", None)).__module__.startswith(REMOTE_CODE)
    with default_dtype(next(policy.parameters()).dtype):
        loaded = hub.transformers_model(str(folder), trust_remote_code=is_remote_code)
    restore_fp32_buffers(loaded)
    return predictions(loaded, tokens)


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


@torch.no_grad()
def predictions(model: nn.Module, tokens: list[int]) -> Tensor:
    """``[t, v]``: the logprobs from the model's own forward in fp32. It must be on the CPU."""
    with _computing_in_fp32(model):
        output = model.eval()(torch.tensor([tokens]))
    return getattr(output, "logits", output)[0].log_softmax(-1)


def predictions_unless_diverged(model: nn.Module, tokens: list[int]) -> Tensor:
    """``predictions``, or an error if they are NaN or a layer's output is too large to square.

    The logits alone would not show the second: a norm then divides by infinity, and gives zeros.
    """
    are_finite = []

    def check(layer: nn.Module, inputs: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        are_finite.append(bool(hidden.square().sum(-1).isfinite().all()))

    with ExitStack() as stack:
        for layer in layers_of(model):
            stack.enter_context(layer.register_forward_hook(check))
        logprobs = predictions(model, tokens)
    if logprobs.isnan().any() or not all(are_finite):
        raise Diverged(
            "the last update made the policy's activations overflow or NaN, so it is not exported"
        )
    return logprobs


def restore_fp32_buffers(model: Any) -> None:
    """Undo the rounding of a transformers model's constants, such as Gemma's embedding scale.

    They are not saved, but are built again in the dtype in which the model is loaded.
    """
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    rounded = {
        name: buffer
        for name, buffer in model.named_buffers()
        if buffer.dtype in (torch.bfloat16, torch.float16)
    }
    if not (rounded and hasattr(model, "config")):
        return
    with init_empty_weights(include_buffers=False), default_dtype(torch.float32):
        in_fp32 = type(model)(_in_fp32(model.config))
    exact_buffers = dict(in_fp32.named_buffers())
    for name, buffer in rounded.items():
        exact = exact_buffers.get(name.replace(".base_layer", ""))  # peft may wrap its layer
        if exact is not None and torch.equal(exact.to(buffer.dtype), buffer):
            buffer.data = exact


def _in_fp32(config: Any) -> Any:
    config = copy.deepcopy(config)
    for each in (config, *(getattr(config, name) for name in config.sub_configs)):
        if each is not None:
            each.dtype = torch.float32
    return config


def difference(trained: Tensor, exported: Tensor) -> float:
    """At the worst position, how far the logprob of a sampled token is expected to be off."""
    errors = torch.where(trained == exported, 0, (trained - exported).abs())  # both may be -inf
    return (trained.exp() * errors).sum(-1).max().item()


@contextmanager
def _computing_in_fp32(model: nn.Module) -> Iterator[None]:
    """Rounding in bf16 would hide a small fault. To save memory, one layer at a time is widened."""
    layers = layers_of(model)
    in_layers = set(layers.parameters())
    with ExitStack() as stack, ExitStack() as layer_stack:

        def widen(layer: nn.Module, *_: Any) -> None:
            layer_stack.close()
            layer_stack.enter_context(_widened(list(layer.parameters())))

        stack.enter_context(_widened([x for x in model.parameters() if x not in in_layers]))
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(widen))
        yield


@contextmanager
def _widened(weights: list[nn.Parameter]) -> Iterator[None]:
    originals = {x: x.data for x in weights if type(x) is nn.Parameter and x.is_floating_point()}
    try:
        for weight, original in originals.items():
            weight.data = original.float()
        yield
    finally:
        for weight, original in originals.items():
            weight.data = original
