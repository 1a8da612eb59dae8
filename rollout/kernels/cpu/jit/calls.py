"""Cheap calls to kernels: from Python with ``Held`` arguments, and from other kernels by address.

Numba's own way compiles a callee again inside each caller, which takes seconds and may round
differently. Called by address, a kernel gives the same bits, whoever calls it.
"""

import inspect
from functools import cache
from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import types
from numba.core import cgutils, sigutils
from numba.experimental import structref
from numba.extending import intrinsic

from rollout.kernels.cpu.jit.compiler import kernel


@cache
def code_address(compiled: Any) -> int:
    """Where the code of a kernel with one signature starts."""
    (result,) = _dispatcher(compiled).overloads.values()
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def caller_of(signature: Any) -> Any:
    """``call(address, arguments)``, for any kernel of this signature. The arguments are a tuple."""
    kinds = types.Tuple(sigutils.normalize_signature(signature)[0])

    @intrinsic
    def call(context: Any, address: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> None:
            kind = context.call_conv.get_function_type(types.void, tuple(kinds))
            callee = builder.inttoptr(values[0], kind.as_pointer())
            _emit_call(context, builder, callee, kinds, values[1])

        return types.void(types.int64, kinds), generate

    return call


def linked(compiled: Any) -> Any:
    """``call(arguments)``, for this kernel. A cached caller finds its address by a symbol."""
    dispatcher = _dispatcher(compiled)
    (signature,) = dispatcher.signatures
    kinds, symbol = types.Tuple(signature), f"rollout.{dispatcher.__qualname__}"
    llvmlite.binding.add_symbol(symbol, code_address(compiled))

    @intrinsic
    def call(context: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> None:
            kind = context.call_conv.get_function_type(types.void, tuple(kinds))
            callee = cgutils.get_or_insert_function(builder.module, kind, symbol)
            _emit_call(context, builder, callee, kinds, values[0])

        return types.void(kinds), generate

    return call


def _dispatcher(compiled: Any) -> Any:
    """The compiled function, inside any lock that ``compiler.kernel`` has put around it."""
    return inspect.unwrap(compiled, stop=lambda each: hasattr(each, "overloads"))


def _emit_call(
    context: Any, builder: ir.IRBuilder, callee: ir.Value, kinds: Any, arguments: ir.Value
) -> None:
    """Call a function that returns nothing, and pass on any exception that it raises."""
    convention, values = context.call_conv, cgutils.unpack_tuple(builder, arguments)
    status, _ = convention.call_function(builder, callee, types.void, tuple(kinds), values)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)


@structref.register
class _HeldType(types.StructRef):
    pass


class Held(structref.StructRefProxy):
    """A value in Numba's own form, which a kernel reads as ``held.value``.

    Numba converts each array in an argument at every call. For a layer's weights, that takes as
    long as a tenth of its products with one row.
    """


structref.define_proxy(Held, _HeldType, ["value"])


@kernel()
def hold(value: Any) -> Held:
    return Held(value)
