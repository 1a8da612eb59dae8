"""Each test makes the real thing with PyTorch's public API, and finds it by the private names."""

import sys
from importlib import import_module

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules import module as all_modules

from rollout.internals import torch as internals
from rollout.internals.torch import release_idle_threads
from tests.server.serving import wait_until


def never_called(*_):
    raise AssertionError


def test_a_copy_shares_tensors_but_no_table_and_is_not_compiled():
    module = nn.Sequential(nn.BatchNorm1d(2))
    (norm,) = module
    norm.compile(backend=never_called)
    copy = internals.copy_module(norm)
    assert copy.weight is norm.weight
    copy(torch.randn(3, 2))
    internals.parameter_table(copy)["weight"] = new = nn.Parameter(torch.ones(2))
    internals.buffer_table(copy)["running_mean"] = new.data
    assert (copy.weight is new, norm.weight is new) == (True, False)
    assert copy.running_mean.data_ptr() == new.data_ptr() != norm.running_mean.data_ptr()
    internals.child_table(module)["0"] = copy
    assert module[0] is copy
    internals.share_parameter_table(copy, norm)
    norm.bias = new
    assert copy.bias is new


def test_hooks_are_found_in_their_tables_and_can_be_copied():
    module, other, calls = nn.Linear(1, 1), nn.Linear(1, 1), []
    hooks = [lambda *_, name=name: calls.append(name) for name in "abcd"]
    module.register_forward_pre_hook(hooks[0])
    module.register_forward_hook(hooks[1])
    module.register_full_backward_pre_hook(hooks[2])
    module.register_full_backward_hook(hooks[3])
    tables = (*internals.forward_hooks(module), *internals.backward_hooks(module))
    assert [list(table.values()) for table in tables] == [[hook] for hook in hooks]
    internals.copy_backward_hooks(module, other)
    other(torch.ones(1, requires_grad=True)).backward()
    assert calls == ["c", "d"]


@pytest.mark.parametrize(
    ("register", "expected"),
    [
        (all_modules.register_module_forward_pre_hook, (True, False)),
        (all_modules.register_module_forward_hook, (True, False)),
        (all_modules.register_module_full_backward_pre_hook, (False, True)),
        (all_modules.register_module_full_backward_hook, (False, True)),
    ],
)
def test_global_hooks_are_found(register, expected):
    with register(never_called):
        found = internals.has_global_forward_hooks(), internals.has_global_backward_hooks()
    assert found == expected


def test_wrappers_are_seen_through():
    module = nn.Linear(1, 1)
    wrapped = checkpoint_wrapper(module)
    assert internals.inside_checkpoint_wrapper(wrapped) is module
    name, _ = next(nn.Sequential(wrapped).named_parameters())
    assert name != internals.name_without_checkpoint_wrappers(name) == "0.weight"
    assert internals.inside_compile_wrapper(torch.compile(module)) is module
    function = torch.compile(never_called)
    assert [internals.is_compiled_function(x) for x in (function, never_called)] == [True, False]
    assert internals.inside_compiled_function(function) is never_called
    assert import_module(internals.REPLICATE_MODULE).replicate


@pytest.mark.filterwarnings("ignore")
def test_sharding_is_recognised():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        module, policy = nn.Linear(2, 2), MixedPrecisionPolicy(torch.bfloat16)
        assert not internals.is_fsdp_module(module)
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (1,)), mp_policy=policy)
        assert internals.is_fsdp_module(module)
        assert internals.fsdp_precision_policy(module) is policy
        assert type(internals.copy_module(module)) is nn.Linear
        tables = internals.forward_hooks(module)
        assert [list(map(internals.is_fsdp_hook, x.values())) for x in tables] == [[True], [True]]
        old = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
        assert all(map(internals.is_fsdp1_parameter, old.parameters()))
    finally:
        dist.destroy_process_group()


def test_tensors_are_found_in_trees_and_count_their_writes():
    x = torch.ones(1)
    assert internals.tensors_in((1, {"a": [x]})) == [x]
    assert internals.map_tensors(lambda each: each + 1, (1, {"a": x})) == (1, {"a": 2})
    before = internals.write_count(x)
    assert internals.write_count(x.add_(1)) > before


def test_a_tensor_subclass_is_taken_apart_and_put_together():
    state = pytest.importorskip("torchao.optim.subclass_8bit").OptimState8bit.zeros((256,))
    assert internals.flatten_subclass(torch.ones(1)) is None
    again = internals.unflatten_subclass(type(state), *internals.flatten_subclass(state))
    assert (type(again), again.codes is state.codes) == (type(state), True)


def test_the_compiler_takes_our_settings_and_marks():
    graphs = []
    function = torch.compile(
        lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False
    )
    with internals.compiler_settings():
        for size in (4, 5):
            internals.mark_dynamic(x := torch.ones(size), [0])
            function(x)
        assert len(graphs) == 1
        with pytest.raises(internals.compile_error_type()):
            torch.compile(lambda x: x if x.sum() > 0 else -x, fullgraph=True, backend="eager")(x)
    with sdpa_kernel(SDPBackend.MATH):
        assert internals.allowed_attention_backends() == [SDPBackend.MATH]


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL and oneDNN")
def test_the_prepacked_products_take_any_number_of_rows():
    x, weight, bias = torch.randn(5, 64), torch.randn(32, 64), torch.randn(32)
    expected = F.linear(x, weight, bias)
    prepacked = internals.onednn_prepack(weight, expected_rows=64)
    torch.testing.assert_close(internals.onednn_linear(x, prepacked, bias), expected)
    torch.testing.assert_close(internals.mkl_prepacked_linear(weight, bias, 64)(x), expected)
    assert isinstance(internals.onednn_supports(torch.bfloat16), bool)
    assert isinstance(internals.onednn_supports(torch.float16), bool)


@pytest.mark.skipif(sys.platform != "linux", reason="it is for GNU OpenMP")
def test_a_threads_openmp_workers_can_be_ended(two_threads):
    torch.ones(10**6).exp()
    before = {thread.id for thread in psutil.Process().threads()}
    release_idle_threads()
    wait_until(lambda: before - {thread.id for thread in psutil.Process().threads()})
