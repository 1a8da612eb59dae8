"""What we use of PyTorch that it does not promise to keep."""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import attention
from torch.nn.modules import module as torch_module
from torch.utils import _pytree

from rollout.internals import home_module

Hooks = dict[int, Callable[..., Any]]

# Modules


def copy_module(module: nn.Module) -> nn.Module:
    """A copy that shares the module's tensors and children, and has its own tables of them.

    ``copy.copy`` would share the tables too, and fails on a module of FSDP2. The copy has the
    class that the module had before FSDP2, and is not compiled.
    """
    kind = type(module).__bases__[-1] if is_fsdp_module(module) else type(module)
    copy: nn.Module = object.__new__(kind)
    for name, value in vars(module).items():
        vars(copy)[name] = value.copy() if isinstance(value, dict | set) else value
    vars(copy).pop("_compiled_call_impl", None)
    return copy


def child_table(module: nn.Module) -> dict[str, Any]:
    """The module's own children by name. Writing to it changes the module."""
    return module._modules


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters by name. Writing to it changes the module."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The module's own buffers by name. Writing to it changes the module."""
    return module._buffers


def share_parameter_table(module: nn.Module, source: nn.Module) -> None:
    """From now on, a parameter that is replaced in ``source`` is replaced in ``module`` too."""
    module._parameters = source._parameters


# Hooks


def forward_hooks(module: nn.Module) -> tuple[Hooks, Hooks]:
    """The tables of the hooks that run before the module's forward, and after it."""
    return module._forward_pre_hooks, module._forward_hooks


def backward_hooks(module: nn.Module) -> tuple[Hooks, Hooks]:
    """The tables of the hooks that run before the module's backward pass, and after it."""
    return module._backward_pre_hooks, module._backward_hooks


def copy_backward_hooks(source: nn.Module, target: nn.Module) -> None:
    target._backward_pre_hooks.update(source._backward_pre_hooks)
    if source._is_full_backward_hook is not None:  # otherwise torch does not run them either
        target._backward_hooks.update(source._backward_hooks)
        target._is_full_backward_hook = source._is_full_backward_hook


def has_global_forward_hooks() -> bool:
    return bool(torch_module._global_forward_pre_hooks or torch_module._global_forward_hooks)


def has_global_backward_hooks() -> bool:
    return bool(torch_module._global_backward_pre_hooks or torch_module._global_backward_hooks)


# Wrappers

_CHECKPOINTED_CHILD = "_checkpoint_wrapped_module"


def inside_checkpoint_wrapper(module: Any) -> Any:
    """The module that an activation checkpointing wrapper holds, or else ``module`` itself."""
    return module._modules.get(_CHECKPOINTED_CHILD, module)


def name_without_checkpoint_wrappers(name: str) -> str:
    return name.replace(f".{_CHECKPOINTED_CHILD}", "")


def inside_compile_wrapper(module: nn.Module) -> nn.Module | None:
    """The module that was given to ``torch.compile``, if ``module`` is what that returned."""
    return module._modules.get("_orig_mod")


def is_compiled_function(function: Any) -> bool:
    return home_module(function).startswith("torch._dynamo")


def inside_compiled_function(function: Any) -> Callable[..., Any]:
    return function._torchdynamo_orig_callable


# Distributed training

REPLICATE_MODULE = "torch.distributed._composable.replicate"


def is_fsdp_module(module: nn.Module) -> bool:
    """Whether ``fully_shard`` has been applied to it. Importing ``FSDPModule`` takes too long."""
    return hasattr(type(module), "reshard")


def is_fsdp_hook(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


def fsdp_precision_policy(module: Any) -> Any:
    """The ``MixedPrecisionPolicy`` that was given to ``fully_shard``."""
    return module._get_fsdp_state()._mp_policy


def is_fsdp1_parameter(parameter: Tensor) -> bool:
    return hasattr(parameter, "_is_flat_param")


# Tensors


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors in nested tuples, lists, dicts and model outputs."""
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, change, tree)


def write_count(tensor: Tensor) -> int | None:
    """How often it has been changed in place, or ``None`` for an inference tensor."""
    return None if tensor.is_inference() else tensor._version


def flatten_subclass(value: Any) -> tuple[dict[str, Tensor], Any] | None:
    """The inner tensors and settings of a tensor subclass, such as torchao's 8-bit state."""
    if not hasattr(value, "__tensor_flatten__"):
        return None
    names, settings = value.__tensor_flatten__()
    return {name: getattr(value, name) for name in names}, settings


def unflatten_subclass(subclass: Any, tensors: dict[str, Tensor], settings: Any) -> Tensor:
    return subclass.__tensor_unflatten__(tensors, settings, None, None)


# The compiler


def compiler_settings() -> AbstractContextManager[None]:
    return torch._dynamo.config.patch(
        # All models in a process share one function's entries, and torch allows 8 by default.
        recompile_limit=256,
        accumulated_recompile_limit=256,
        skip_nnmodule_hook_guards=False,  # or a hook that is added later would never run
    )


def compile_error_type() -> type[Exception]:
    return torch._dynamo.exc.TorchDynamoException


def mark_dynamic(tensor: Tensor, dimensions: list[int]) -> None:
    """Ask for one compiled graph to serve all sizes of these dimensions, where it can."""
    torch._dynamo.maybe_mark_dynamic(tensor, dimensions)


def allowed_attention_backends() -> list[attention.SDPBackend]:
    """The backends that ``sdpa_kernel`` allows at this moment, in the order of preference."""
    return attention._cur_sdpa_kernel_backends(with_priority=True)


# Matrix products on a CPU. Both libraries choose a prepacked layout for an expected number of
# rows, and then accept any other number.


def onednn_supports(dtype: torch.dtype) -> bool:
    """Whether oneDNN multiplies in bf16 or fp16 here, natively or by emulation."""
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float16 and torch.ops.mkldnn._is_mkldnn_fp16_supported()


def onednn_prepack(weight: Tensor, expected_rows: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, expected_rows)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.linear``, on a plain or a prepacked weight."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def mkl_prepacked_linear(
    weight: Tensor, bias: Tensor | None, expected_rows: int
) -> Callable[[Tensor], Tensor]:
    """``F.linear`` on a prepacked fp32 copy of ``weight``, which it does not keep."""
    prepacked = torch.ops.mkl._mkl_reorder_linear_weight(weight, expected_rows)
    # When told the true row count, the operator reads only the shape of the plain weight.
    shape_only, features = weight.new_zeros(()).expand(weight.shape), weight.shape[1]
    return lambda x: torch.ops.mkl._mkl_linear(
        x, prepacked, shape_only, bias, x.numel() // features
    )


def release_idle_threads() -> None:
    """End this thread's OpenMP workers, which come back when it needs them.

    With more workers than cores, GNU OpenMP stops spinning. Another thread's steps then take twice
    as long, even though these are idle.
    """
    with suppress(AttributeError):  # torch may be built without OpenMP
        ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(1)
