"""Our calls of ``torch.cuda``, on a stand-in that fails where torch 2.11 or 2.13 would."""

import threading
import warnings
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from rollout.kernels.cuda import graphs
from rollout.kernels.cuda.graphs import Graphs, bucket

CPU = torch.device("cpu")


class Stream:
    def __init__(self, device=None):
        self.has_workspace = False  # cuBLAS's

    def wait_stream(self, other):
        pass


@pytest.fixture
def gpu(as_gpu, monkeypatch):
    gpu = SimpleNamespace(stream=Stream(), mode=0, free=70, emptied=0, captures=0, graph=None)

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            assert gpu.stream.has_workspace, "it would be allocated inside the graph's pool"
            gpu.graph, self.stream, self.own_pool = self, gpu.stream, pool or object()
            gpu.captures += 1

        def capture_end(self):
            gpu.graph = None

        def pool(self):
            return self.own_pool

        def replay(self):
            assert self.stream.has_workspace, "another graph has freed this one's workspace"

        def __del__(self):
            self.stream.has_workspace = False

    @contextmanager
    def on(stream):
        before, gpu.stream = gpu.stream, stream
        try:
            yield
        finally:
            gpu.stream = before

    def product():
        gpu.stream.has_workspace = True
        return torch.ones(1)

    def read():
        assert gpu.graph is None, "a capture has failed, and torch cannot undo that"
        if gpu.mode == 2:
            raise RuntimeError("called a synchronizing CUDA operation")
        if gpu.mode == 1:
            warnings.warn("called a synchronizing CUDA operation (Triggered", stacklevel=1)
        return product()

    stand_ins = {
        "CUDAGraph": Graph,
        "Stream": Stream,
        "stream": on,
        "device": lambda device: nullcontext(),
        "current_stream": lambda device: gpu.stream,
        "mem_get_info": lambda device: (gpu.free, 80),
        "empty_cache": lambda: setattr(gpu, "emptied", gpu.emptied + 1),
        "get_sync_debug_mode": lambda: gpu.mode,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "mode", mode),
    }
    for name, value in stand_ins.items():
        assert hasattr(torch.cuda, name)
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(graphs, "_free_streams", {CPU: []})
    gpu.product, gpu.read = product, read
    return gpu


def run(each, step, times=3, key="step"):
    for _ in range(times):
        each.run(key, step)


def test_one_sessions_graphs_outlive_anothers(gpu):
    first, second = Graphs(CPU), Graphs(CPU)
    for each in (first, second):
        run(each, gpu.product)
    first.clear()
    run(second, gpu.product)
    run(first, gpu.product)
    assert gpu.captures == 3


def test_sessions_that_follow_each_other_share_one_stream(gpu):
    for _ in range(3):
        run(each := Graphs(CPU), gpu.product)
        each.clear()
    assert len(graphs._free_streams[CPU]) == 1


def test_no_run_calls_its_step_twice_and_a_size_that_comes_once_is_not_recorded(gpu):
    calls, each = [], Graphs(CPU)
    run(each, lambda: calls.append("once") or gpu.product(), 1, "rare")
    run(each, lambda: calls.append("often") or gpu.product(), 9)
    assert (calls, gpu.captures) == (["once", "often", "often"], 1)


def test_a_step_that_waits_is_never_captured(gpu, caplog):
    run(Graphs(CPU), gpu.read, 5)
    assert (gpu.captures, gpu.mode) == (0, 0)
    assert "without a CUDA graph" in caplog.text


def test_a_wait_in_only_the_first_run_does_not_count(gpu):
    steps = iter([gpu.read, gpu.product, gpu.product])
    run(Graphs(CPU), lambda: next(steps)(), 5)
    assert gpu.captures == 1


def test_another_threads_wait_neither_fails_nor_counts(gpu):
    results = []

    def step():
        if gpu.graph is None:
            thread = threading.Thread(target=lambda: results.append(gpu.read()))
            thread.start()
            thread.join()
        return gpu.product()

    run(Graphs(CPU), step, 2)
    assert (len(results), gpu.captures) == (1, 1)


def test_other_warnings_of_a_warm_up_are_shown(gpu):
    with pytest.warns(UserWarning, match="the model's own"):
        Graphs(CPU).run("step", lambda: warnings.warn("the model's own", stacklevel=1))


def test_nothing_goes_on_after_a_failed_capture(gpu):
    def step():
        if gpu.graph is not None:
            raise RuntimeError("operation not permitted when stream is capturing")
        return gpu.product()

    with pytest.raises(RuntimeError, match=r'(?s)not permitted.*layout="padded"'):
        run(Graphs(CPU), step)


@pytest.mark.parametrize(("free", "emptied"), [(70, 0), (12, 1)])
def test_the_trainers_cached_memory_is_freed_only_if_the_graphs_need_it(gpu, free, emptied):
    gpu.free, each = free, Graphs(CPU)
    each.workspace_bytes = 5
    for key in range(3):
        run(each, gpu.product, key=key)
    assert gpu.emptied == emptied


def test_requests_that_all_differ_do_not_record_without_end(gpu, monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_GRAPHS", 4)
    each = Graphs(CPU)
    for key in range(20):
        run(each, gpu.product, key=key)
        assert len(each._replays) <= 5


def test_few_sizes_serve_all_steps_and_waste_at_most_a_quarter():
    assert len({bucket(tokens) for tokens in range(1, 4097)}) <= 22
    assert all(tokens <= bucket(tokens) <= 1.25 * tokens for tokens in range(256, 4097))
