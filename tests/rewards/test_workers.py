import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rollout.rewards.workers import WorkerPool
from rollout.usercode.background import result_of
from tests.distributed import launch

SCRIPT = """
import asyncio, multiprocessing
from contextlib import closing

def double(completions):
    return [2 * len(text) for text in completions]

def main():
    from rollout.rewards.workers import WorkerPool

    with closing(WorkerPool("reward", double, count=1, seconds=60)) as pool:
        print(asyncio.run(pool(completions=["abc"])))

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=main).start()
"""


@pytest.mark.slow
def test_a_scripts_own_function_runs_in_a_worker_of_a_spawned_process(tmp_path):
    """That is how ``torch.multiprocessing.spawn`` starts its ranks."""
    (tmp_path / "train.py").write_text(SCRIPT)
    ended = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, text=True)
    assert ended.stdout == "[6]\n", ended.stderr


def start_children_and_hang(path):
    options = ({}, {"start_new_session": True})
    children = [subprocess.Popen(["sleep", "600"], **each).pid for each in options]
    Path(f"{path}.new").write_text(json.dumps([os.getpid(), *children]))
    Path(f"{path}.new").rename(path)
    return sum(range(10**12))  # it holds the GIL


def call_a_worker(path):
    result_of(WorkerPool("reward", start_children_and_hang, 1, 600)(path=path))


@pytest.mark.slow
def test_a_worker_and_its_children_end_with_a_killed_trainer(tmp_path):
    trainer = launch.Ranks(1, call_a_worker, str(tmp_path / "pids"))
    launch.wait_for(tmp_path / "pids")
    processes = list(map(psutil.Process, json.loads((tmp_path / "pids").read_text())))
    trainer.processes[0].kill()
    _, alive = psutil.wait_procs(processes, timeout=5)
    alive = [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
    for each in alive:
        each.kill()
    assert not alive
