"""A stand-in for a CUDA graph, which is as unforgiving as a real one.

It records each operator and Triton launch with the very tensors and numbers that it was given. A
replay runs those again, and none of the step's Python.
"""

from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from rollout.internals.torch import tensors_in
from rollout.kernels.cuda import graphs

aten = torch.ops.aten
NEED_THE_HOST = {aten._local_scalar_dense.default, aten.nonzero.default, aten.lift_fresh.default}


class Recording(TorchDispatchMode):
    def __init__(self, step):
        from triton.runtime.interpreter import InterpretedFunction

        super().__init__()
        self.calls, real_launch = [], InterpretedFunction.run

        def launch(*args, **kwargs):
            self.calls.append(partial(real_launch, *args, **kwargs))
            with _disable_current_modes():
                return self.calls[-1]()

        with patch.object(InterpretedFunction, "run", launch), self:
            self.output = step()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in NEED_THE_HOST:
            raise RuntimeError(f"{function} is not permitted while a graph is recorded")
        call = partial(function, *args, **kwargs or {})
        result = call()

        def replay():
            for old, new in zip(tensors_in(result), tensors_in(call()), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.calls.append(replay)
        return result

    def __call__(self):
        for call in self.calls:
            call()
        return self.output


class _HostReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function in NEED_THE_HOST
        return function(*args, **kwargs or {})


def noticing_waits(step):
    """What torch's debug mode tells of a GPU."""
    with _HostReads() as reads:
        return step(), bool(reads.count)


def use_recorder(monkeypatch, record, warm_up=lambda step: (step(), False)):
    """``record(step)`` gives the function that replays it."""
    recorder = SimpleNamespace(record=lambda step, _: record(step), warm_up=warm_up, close=list)
    monkeypatch.setattr(graphs, "Recorder", lambda device: recorder)
