"""What we know of each model library. A library is imported when its first model arrives."""

from importlib import import_module
from typing import Any

from torch import nn

from rollout.distributed.fsdp import Sharding, is_shard
from rollout.errors import ModelError, ModelTypeError, OptionTypeError
from rollout.internals import bitsandbytes
from rollout.internals import torch as torch_internals
from rollout.models.copying import inherit_backward_hooks, unwrap, wrappers
from rollout.models.images import Probe
from rollout.models.shadow import Shadow
from rollout.models.stages import Stage

# Modules that a shadow cannot stand in for, by the Python module that defines their classes.
_REFUSED_MODULES = {
    "torch.ao.nn.quantized": "torch.ao's quantised layers, which scale by the whole batch",
    torch_internals.REPLICATE_MODULE: "replicate(); use DistributedDataParallel",
}


def make_shadow(
    model: nn.Module,
    *,
    for_training: bool = False,
    scalar: bool = False,
    stage: Stage | None = None,
    probe: Probe | None = None,
) -> Shadow:
    """A shadow of ``model`` as it is now, or an error that says why it cannot be run exactly.

    Args:
        for_training: Whether the shadow will run a backward pass.
        scalar: Whether it is a value or reward model, which has one output per token.
        stage: Keep only this pipeline stage, if the model has more.
        probe: If the shadow is to read images.
    """
    if not isinstance(model, nn.Module):
        raise OptionTypeError("model", f"must be a torch.nn.Module, not {type(model).__name__}")
    inner = unwrap(model)
    build = library_of(inner).make_shadow
    if problem := _unsupported_set_up(inner):
        raise ModelError(problem)
    shadow = build(inner, for_training=for_training, scalar=scalar, probe=probe)
    if stage is not None:
        shadow.keep_only(stage)
    shadow.sharding.leave_logits_unrounded(shadow.head)
    if for_training:
        inherit_backward_hooks(model, shadow.root)
    if scalar and (outputs := len(shadow.head.weight)) != 1:
        problem = f"a value or reward model has one output, and this {shadow.name} has {outputs}"
        raise ModelError(problem)
    if not shadow.sharding.is_sharded:  # else it has no weights yet, and its first forward checks
        shadow.require_no_token_mixing()
    return shadow


def library_of(model: nn.Module) -> Any:
    """The adapter of the model's library, which is the package ``torchtune`` or ``transformers``.

    Each has ``make_shadow``, and the modules ``training`` and ``export`` with the same functions.
    """
    *_, model = wrappers(model)
    packages = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    if "torchtune" in packages:
        return import_module("rollout.models.torchtune")
    if packages & {"transformers", "peft"}:
        return import_module("rollout.models.transformers")
    raise ModelTypeError(
        f"{type(model).__name__} is not supported. Pass a torchtune TransformerDecoder or a "
        "transformers causal language model."
    )


def _unsupported_set_up(model: nn.Module) -> str | None:
    """What is wrong with the way that the model is sharded, quantised or placed, if anything."""
    name, sharding, parameters = type(model).__name__, Sharding(model), list(model.parameters())
    for parameter in parameters:
        is_foreign_shard = is_shard(parameter) and not sharding.owns(parameter)
        if is_foreign_shard or torch_internals.is_fsdp1_parameter(parameter):
            return (
                f"{name} is sharded by FSDP1 or tensor parallelism, which is not supported. "
                "FSDP2's fully_shard is."
            )
    if any(map(bitsandbytes.is_repacked, parameters)):
        return (
            f"bitsandbytes has repacked the 4-bit weights of {name} for inference, as it does in "
            "eval mode on this CPU, and they can no longer be trained through. Load it again, and "
            "call model.train() before any forward of your own."
        )
    classes = {base for cls in set(map(type, model.modules())) for base in cls.__mro__}
    if any(cls.__name__ == "Linear8bitLt" for cls in classes):
        return (
            f"{name} is not supported with bitsandbytes' 8-bit layers, which look for outliers in "
            "the whole batch. Its 4-bit layers are."
        )
    if sharding.is_sharded and any(map(_has_tensor_parallel_hook, model.modules())):
        return f"{name} is not supported with tensor parallelism"
    for python_module, description in _REFUSED_MODULES.items():
        if any(cls.__module__.startswith(python_module) for cls in classes):
            return f"{name} is not supported with {description}"
    devices = sorted({str(sharding.compute_device(parameter)) for parameter in parameters})
    if len(devices) != 1 or "meta" in devices:
        return f"the weights of {name} must be loaded on one device, and are on {devices}"
    return None


def _has_tensor_parallel_hook(module: nn.Module) -> bool:
    return any(
        str(getattr(hook, "__module__", "")).startswith("torch.distributed.tensor")
        for hooks in torch_internals.forward_hooks(module)
        for hook in hooks.values()
    )
