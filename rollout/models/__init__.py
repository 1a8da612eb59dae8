"""One adapter per model library. They alone know those libraries, and import them on first use."""

from torch import nn

from rollout.distributed.fsdp import Sharding, is_shard
from rollout.models.shadow import Adapter
from rollout.models.copying import unwrap

# Modules that a shadow cannot stand in for, by where their classes live.
_REFUSED = {
    "torch.ao.nn.quantized": "torch.ao's quantised layers, which scale by the whole batch",
    "torch.distributed._composable.replicate": "replicate(); use DistributedDataParallel",
}
_TENSOR_PARALLEL = "torch.distributed.tensor"


def adapt(model: nn.Module, *, training: bool = False, scalar: bool = False) -> Adapter:
    """A shadow of ``model`` as it is now, or an error that says why it cannot be run exactly.

    A ``training`` shadow has a backward pass. A ``scalar`` model is a value or reward model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    model = unwrap(model)
    packages = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    adapter: Adapter
    if "torchtune" in packages:
        from rollout.models.torchtune import TorchtuneAdapter

        adapter = TorchtuneAdapter(_supported(model), training=training, scalar=scalar)
    elif packages & {"transformers", "peft"}:
        from rollout.models.transformers import TransformersAdapter

        adapter = TransformersAdapter(_supported(model), training=training, scalar=scalar)
    else:
        raise TypeError(
            f"model: {type(model).__name__} is not supported. Pass a torchtune TransformerDecoder "
            "or a transformers causal language model."
        )
    if scalar and (outputs := len(adapter.head.weight)) != 1:  # type: ignore[arg-type]
        raise ValueError(
            f"model: a value or reward model has one output, and this {adapter.name} has {outputs}"
        )
    if not adapter.sharding:  # else it has no weights yet, and its first forward does this
        adapter.clear_suspects()
    return adapter


def _supported(model: nn.Module) -> nn.Module:
    name = type(model).__name__
    sharding, parameters = Sharding(model), list(model.parameters())
    for p in parameters:
        if hasattr(p, "_is_flat_param") or (is_shard(p) and not sharding.owns(p)):
            raise ValueError(
                f"model: {name} is sharded by FSDP1 or tensor parallelism, which is not supported. "
                "FSDP2's fully_shard is."
            )
    for module in model.modules() if sharding else ():
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if any(str(getattr(x, "__module__", "")).startswith(_TENSOR_PARALLEL) for x in hooks):
            raise ValueError(f"model: {name} is not supported with tensor parallelism")
    homes = {base.__module__ for cls in set(map(type, model.modules())) for base in cls.__mro__}
    for home, what in _REFUSED.items():
        if any(each.startswith(home) for each in homes):
            raise ValueError(f"model: {name} is not supported with {what}")
    devices = {str(sharding.device(p)) for p in parameters}
    if len(devices) != 1 or "meta" in devices:
        raise ValueError(
            f"model: the weights of {name} must be loaded on one device, and are on "
            f"{sorted(devices)}"
        )
    return model
