"""Real processes on 127.0.0.1, with the environment that torchrun gives them.

They are forked from a server that has imported the libraries, which saves ten seconds each.
"""

import faulthandler
import multiprocessing.forkserver
import os
import socket
import tempfile
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.distributed.preloaded"])
PATIENCE = 100
_NO_CURVES = "TEST_DRAWS_NO_CURVES"  # an environment variable, so that it reaches the ranks


@dataclass
class Ended:
    statuses: list[int]
    outputs: list[str]

    def require_success(self):
        assert not any(self.statuses), "\n".join([*self.outputs, f"statuses: {self.statuses}"])
        return self


class Ranks:
    """``count`` processes, each in ``target(*arguments)``."""

    def __init__(self, count, target, *arguments):
        self._folder, port = tempfile.TemporaryDirectory(), free_port()
        self._logs = [Path(self._folder.name, str(rank)) for rank in range(count)]
        self.processes = []
        _start_server()
        for rank, log in enumerate(self._logs):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "MASTER_PORT": port}
            place |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
            environment = os.environ | {key: str(value) for key, value in place.items()}
            process = _CONTEXT.Process(target=_enter, args=(environment, log, target, arguments))
            process.start()
            self.processes.append(process)

    def wait(self, only=None):
        """For all, or ``only`` some. Any that is left is killed, and has the status ``None``."""
        deadline = time.monotonic() + PATIENCE
        for rank in range(len(self.processes)) if only is None else only:
            self.processes[rank].join(max(deadline - time.monotonic(), 0))
        statuses = [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
        outputs = [log.read_text() for log in self._logs]
        self._folder.cleanup()
        assert only is not None or None not in statuses, "a rank hangs:\n" + "\n".join(outputs)
        return Ended(statuses, outputs)


def in_group(count, target, *arguments):
    """Run ``target(rank, *arguments)`` on each rank of a gloo group, as a user's program would."""
    return Ranks(count, _joined, target, arguments).wait().require_success()


def recipe(name, arguments):
    from rollout.config import cli

    module = import_module(f"rollout.recipes.{name}")
    cli.run(getattr(module, name), module.Config, arguments)


def skip_curves(monkeypatch):
    """In this process and in its ranks. Drawing takes nearly as long as the rest of a tiny run."""
    monkeypatch.setattr("rollout.trainer.monitor.save_curves", lambda *_: None)
    monkeypatch.setenv(_NO_CURVES, "1")


def wait_for(path):
    deadline = time.monotonic() + PATIENCE
    while not Path(path).exists():
        assert time.monotonic() < deadline, f"{path} never appeared"
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _start_server():
    """It does not inherit ``sys.path``, and would skip a module that it cannot find."""
    with patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parents[2])):
        multiprocessing.forkserver.ensure_running()


def _enter(environment, log, target, arguments):
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
    torch.set_num_threads(1)
    torch.seed()  # or all would share the server's
    if _NO_CURVES in os.environ:
        skip_curves(pytest.MonkeyPatch())
    _take_fsdps_branch_for_accelerators()
    target(*arguments)


def _take_fsdps_branch_for_accelerators():
    """Only there does its root hook move the inputs, which on torch 2.11 must not be empty."""
    as_accelerator = patch.object(torch._C, "_get_privateuse1_backend_name", lambda: "cpu")
    FSDPState._root_pre_forward = as_accelerator(FSDPState._root_pre_forward)


def _joined(target, arguments):
    dist.init_process_group("gloo")
    target(dist.get_rank(), *arguments)
    dist.barrier()
    dist.destroy_process_group()
