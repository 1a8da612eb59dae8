"""Copies of a module tree that share its ``Parameter``s, and can be changed without changing it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.parallel import DataParallel, DistributedDataParallel


def wrappers(model: nn.Module) -> Iterator[nn.Module]:
    """``model``, then what each compile or data-parallel wrapper holds, from the outside in."""
    yield model
    if isinstance(model, DistributedDataParallel | DataParallel):
        yield from wrappers(model.module)
    elif (compiled := model._modules.get("_orig_mod")) is not None:
        yield from wrappers(compiled)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any compile and data-parallel wrappers."""
    *outer, inner = wrappers(model)
    for wrapper in outer:
        is_patched = "forward" in vars(wrapper) and not _is_compiled(wrapper.forward)
        if is_patched or _is_hooked(wrapper):
            raise ValueError(
                f"model: its {type(wrapper).__name__} wrapper has a hook or a replaced forward, "
                "such as accelerate's mixed precision. Apply that to the model, then wrap it."
            )
    return inner


def is_plain(module: nn.Module) -> bool:
    """Whether calling ``module`` runs its class's ``forward`` and nothing else."""
    return not (_is_hooked(module) or "forward" in vars(module))


def has_global_hooks() -> bool:
    """Those of ``register_module_forward_hook``, which every module runs."""
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def is_fsdp(module: nn.Module) -> bool:
    return hasattr(type(module), "reshard")


def is_fsdp_hook(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


def _is_hooked(module: nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return not all(map(is_fsdp_hook, hooks))


def copy_tree(
    root: nn.Module, *, checkpointing: bool, twins: dict[int, nn.Module] | None = None
) -> nn.Module:
    """Copy every module of ``root``, in eval mode, uncompiled and without FSDP2's hooks.

    Tensors are shared. Activation checkpointing wrappers are kept only if ``checkpointing`` is
    true. ``twins`` gains each module's copy, by the module's id.
    """
    return _copy(root, checkpointing, {} if twins is None else twins)


def _copy(module: nn.Module, checkpointing: bool, done: dict[int, nn.Module]) -> nn.Module:
    if id(module) in done:  # torchtune's layers share one rotary module
        return done[id(module)]
    inner: Any = unwrap(module)
    if inner is module and not checkpointing and is_plain(module):
        inner = module._modules.get("_checkpoint_wrapped_module", module)
    if inner is not module:
        return done.setdefault(id(module), _copy(inner, checkpointing, done))
    # ``copy.copy`` would share the dicts of children, parameters, buffers and hooks.
    kind = type(module).__bases__[-1] if is_fsdp(module) else type(module)
    twin: nn.Module = object.__new__(kind)
    done[id(module)] = twin
    state = vars(twin)
    state.update({k: v.copy() if isinstance(v, dict | set) else v for k, v in vars(module).items()})
    state["training"] = False
    state.pop("_compiled_call_impl", None)
    for hooks in (twin._forward_pre_hooks, twin._forward_hooks):
        for key in [key for key, hook in hooks.items() if is_fsdp_hook(hook)]:
            del hooks[key]
    if "forward" in state and (forward := _rebind(state.pop("forward"), module, twin)):
        state["forward"] = forward
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _copy(child, checkpointing, done)
    return twin


def _rebind(forward: Any, module: nn.Module, twin: nn.Module) -> Callable[..., Any] | None:
    """A patched ``forward``, made to run on the copy. ``None`` stands for the class's own.

    Left as it is, it would call back into the user's model and skip the engine.
    """
    if _is_compiled(forward) and not isinstance(forward, MethodType):
        return _rebind(forward._torchdynamo_orig_callable, module, twin)
    if isinstance(forward, partial) and forward.func.__module__ == "accelerate.hooks":
        # It only moves tensors between devices, and a supported model is on one.
        return _rebind(module._old_forward, module, twin)
    if _is_trls(forward):  # unless TRL itself asks for more, it only calls the one that it replaced
        return _rebind(_captured(forward)["original_forward"], module, twin)
    inner = vars(module).get("_original_forward")
    if _home(forward).startswith("accelerate.utils") and _is_trls(inner):  # in mixed precision
        autocast = _captured(forward.__wrapped__.model_forward)["autocast_instance"]
        return autocast(_rebind(inner, module, twin) or MethodType(type(twin).forward, twin))
    if (
        isinstance(forward, MethodType)
        and forward.__self__ is module
        and not _holds(forward, module)
    ):
        if forward.__func__ is type(module).forward:
            return None
        return MethodType(forward.__func__, twin)
    name = f"a function of {_home(forward)}" if _home(forward) else f"a {type(forward).__name__}"
    raise ValueError(
        f"model: the forward of {type(module).__name__} has been replaced by {name}, which is "
        "tied to one module, and would not follow a copy. Use a forward hook, a subclass, or a "
        "bound method that reaches the module through self alone."
    )


def _is_compiled(function: Any) -> bool:
    return _home(function).startswith("torch._dynamo")


def _is_trls(function: Any) -> bool:
    return _home(function).startswith("trl.") and function.__code__.co_name == "_fused_forward"


def _home(function: Any) -> str:
    """Where its code lives. A decorator copies ``__module__`` from what it wraps."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def _captured(function: Any) -> Mapping[str, Any]:
    return inspect.getclosurevars(function).nonlocals


def _holds(method: MethodType, module: nn.Module) -> bool:
    """Whether ``method`` has captured ``module``, or one of its methods."""
    if not inspect.isfunction(method.__func__):
        return False
    names = inspect.getclosurevars(method)
    held = [*names.nonlocals.values(), *names.globals.values(), *(method.__defaults__ or ())]
    return any(x is module or (isinstance(x, MethodType) and x.__self__ is module) for x in held)
