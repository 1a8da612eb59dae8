"""Copies of a module tree that share its ``Parameter``s, and can be changed without changing it."""

import inspect
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from rollout.errors import ModelError
from rollout.internals import accelerate, bitsandbytes, home_module, trl
from rollout.internals import torch as torch_internals
from rollout.internals.torch import is_compiled_function, is_fsdp_hook


def wrappers(model: nn.Module) -> Iterator[nn.Module]:
    """``model``, and then what each compile or data-parallel wrapper holds, from the outside in."""
    yield model
    if isinstance(model, DistributedDataParallel | DataParallel):
        yield from wrappers(model.module)
    elif (inner := torch_internals.inside_compile_wrapper(model)) is not None:
        yield from wrappers(inner)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any compile and data-parallel wrappers."""
    *outer, inner = wrappers(model)
    for wrapper in outer:
        is_patched = "forward" in vars(wrapper) and not is_compiled_function(wrapper.forward)
        if is_patched or _has_forward_hooks(wrapper):
            raise ModelError(
                f"its {type(wrapper).__name__} wrapper has a hook or a replaced forward, such as "
                "accelerate's mixed precision. Apply that to the model, then wrap it."
            )
    return inner


def is_plain(module: nn.Module) -> bool:
    """Whether calling ``module`` runs its class's ``forward``, with no hook in either pass."""
    has_hooks = _has_forward_hooks(module) or any(torch_internals.backward_hooks(module))
    return not has_hooks and "forward" not in vars(module)


def has_plain_children(module: nn.Module) -> bool:
    """Whether all modules inside ``module`` are plain. A fused forward would never call them."""
    _, *children = module.modules()
    return all(map(is_plain, children))


def has_plain_weight(module: nn.Module) -> bool:
    """Whether ``module`` is plain and its weight is an ordinary tensor, not a quantised one."""
    weight = torch_internals.parameter_table(module).get("weight")
    return is_ordinary(weight) and is_plain(module)


def has_plain_weights(module: nn.Module) -> bool:
    """The same, of every module and weight inside it."""
    return all(map(is_ordinary, module.parameters())) and all(map(is_plain, module.modules()))


def is_ordinary(weight: Any) -> bool:
    return type(weight) is nn.Parameter


def is_plain_linear(module: Any) -> bool:
    return type(module) is nn.Linear and has_plain_weight(module)


def inherit_backward_hooks(wrapped: nn.Module, copy: nn.Module) -> None:
    """Give ``copy`` the backward hooks of the compile wrappers, which it leaves out."""
    for wrapper in wrappers(wrapped):
        if torch_internals.inside_compile_wrapper(wrapper) is not None:
            torch_internals.copy_backward_hooks(wrapper, copy)


def copy_tree(
    root: nn.Module, *, for_training: bool, copies: dict[int, nn.Module] | None = None
) -> nn.Module:
    """Copy every module of ``root``, in eval mode, uncompiled and without FSDP2's hooks.

    Args:
        for_training: Keep activation checkpointing wrappers and backward hooks.
        copies: Gains each module's copy, under the module's id.
    """
    copies = {} if copies is None else copies
    if id(root) in copies:  # torchtune's layers share one rotary module
        return copies[id(root)]
    inner = unwrap(root)
    if inner is root and not for_training and is_plain(root):
        inner = torch_internals.inside_checkpoint_wrapper(root)
    if inner is not root:
        copy = copies[id(root)] = copy_tree(inner, for_training=for_training, copies=copies)
        if for_training:
            inherit_backward_hooks(root, copy)
        return copy
    copy = copies[id(root)] = _copy_one(root, for_training)
    children = torch_internals.child_table(copy)
    for name, child in children.items():
        if child is not None:
            children[name] = copy_tree(child, for_training=for_training, copies=copies)
    return copy


def _copy_one(module: nn.Module, for_training: bool) -> nn.Module:
    copy = torch_internals.copy_module(module)
    vars(copy)["training"] = False  # nn.Module's own setattr is slow
    bitsandbytes.keep_weight_layout(copy)
    for hooks in torch_internals.forward_hooks(copy):
        for key in [key for key, hook in hooks.items() if is_fsdp_hook(hook)]:
            del hooks[key]
    if not for_training:  # they would never run, and would keep the module from being tuned
        for hooks in torch_internals.backward_hooks(copy):
            hooks.clear()
    if "forward" in vars(copy):
        forward = _rebind(vars(copy).pop("forward"), module, copy)
        if forward is not None:
            copy.forward = forward
    return copy


def _rebind(forward: Any, module: nn.Module, copy: nn.Module) -> Callable[..., Any] | None:
    """Make a patched ``forward`` run on the copy. ``None`` stands for the class's own forward.

    Left as it is, the patch would call back into the user's model and skip the engine.
    """
    if is_compiled_function(forward) and not isinstance(forward, MethodType):
        return _rebind(torch_internals.inside_compiled_function(forward), module, copy)
    # A supported model is on one device, so accelerate's hook has nothing to move.
    if inner := accelerate.forward_under_device_hook(forward, module):
        return _rebind(inner, module, copy)
    if inner := trl.forward_under_patch(forward):
        return _rebind(inner, module, copy)
    inner = accelerate.forward_under_autocast(forward, module)
    if trl.forward_under_patch(inner):
        rebound = _rebind(inner, module, copy) or MethodType(type(copy).forward, copy)
        return accelerate.autocast_of(forward)(rebound)
    is_method = isinstance(forward, MethodType) and forward.__self__ is module
    if is_method and not _captures(forward, module):
        is_class_forward = forward.__func__ is type(module).forward
        return None if is_class_forward else MethodType(forward.__func__, copy)
    python_module = home_module(forward)
    patch = f"a function of {python_module}" if python_module else f"a {type(forward).__name__}"
    raise ModelError(
        f"the forward of {type(module).__name__} has been replaced by {patch}, which is tied to "
        "one module, and would not follow a copy. Use a forward hook, a subclass, or a bound "
        "method that reaches the module through self alone."
    )


def _captures(method: MethodType, module: nn.Module) -> bool:
    """Whether ``method`` refers to ``module``, or to a method of it, other than through self."""
    if not inspect.isfunction(method.__func__):
        return False
    names = inspect.getclosurevars(method)
    values = [*names.nonlocals.values(), *names.globals.values(), *(method.__defaults__ or ())]
    return any(x is module or (isinstance(x, MethodType) and x.__self__ is module) for x in values)


def _has_forward_hooks(module: nn.Module) -> bool:
    """FSDP2's own hooks do not count, because a copy leaves them out."""
    before, after = torch_internals.forward_hooks(module)
    return not all(map(is_fsdp_hook, (*before.values(), *after.values())))


def named_weights(model: nn.Module, *, trained: bool) -> dict[str, Tensor]:
    """Those that are trained, or else the frozen ones, by names that no wrapper changes."""
    named = ((name, x) for name, x in model.named_parameters() if x.requires_grad == trained)
    return {torch_internals.name_without_checkpoint_wrappers(name): x for name, x in named}
