"""Tests and measures rollout on a GPU, in stages. It needs no data and no network.

Each stage has a process of its own and a time limit. Its lines go to the terminal and to a file as
they come. So that the wheels can be installed first, this file imports no library.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
STAGE_SECONDS = 470
# The module of each stage, with the most telling first.
STAGES = {
    "kernels": "tests.gpu.on_a_device",
    "generation": "tests.gpu.on_a_device",
    "speed": "benchmarks.gpu.speed",
    "recipes": "benchmarks.gpu.recipes",
    "gradients": "tests.gpu.on_a_device",
    "modes": "tests.gpu.on_a_device",
    "peers": "benchmarks.gpu.speed",
}


def run_stage(command: list[str], environment: dict[str, str], log: Path, seconds: float) -> str:
    """Run it, and return how it has ended."""
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )

    def stop() -> None:
        with suppress(ProcessLookupError):  # its own processes too, which would keep the device
            os.killpg(process.pid, signal.SIGKILL)

    timer, start = threading.Timer(seconds, stop), time.monotonic()
    timer.start()
    try:
        with log.open("wb", buffering=0) as file:
            for line in process.stdout or ():
                file.write(line)
                print(line.decode(errors="replace"), end="", flush=True)
        status = process.wait()
    finally:
        timer.cancel()
        stop()
    if time.monotonic() - start >= seconds:
        return "ran out of time"
    return "FAILED" if status else "passed"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"by default, all of {', '.join(STAGES)}")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is tiny")
    parser.add_argument("--model", help="for speed and peers, in place of random weights")
    parser.add_argument("--wheels", type=Path, help="the folder that make gpu-wheels has filled")
    parser.add_argument("--output", type=Path, default=Path("outputs/benchmarks/gpu"))
    args = parser.parse_args()
    if unknown := [stage for stage in args.stages if stage not in STAGES]:
        parser.error(f"{unknown[0]} is not one of the stages {', '.join(STAGES)}")
    wheels = sorted(args.wheels.glob("*.whl")) if args.wheels else []
    if args.wheels and not wheels:
        parser.error(f"--wheels: {args.wheels} has no wheel")
    has_gpu = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    if args.device == "cuda" and subprocess.run(has_gpu).returncode:
        parser.error("torch sees no CUDA device")

    args.output.mkdir(parents=True, exist_ok=True)
    outcomes = []
    with tempfile.TemporaryDirectory() as site:
        if wheels:  # beside the machine's own packages, which stay as they are
            offline = "--quiet", "--no-index", "--no-deps", "--no-compile", "--target", site
            subprocess.run([sys.executable, "-m", "pip", "install", *offline, *wheels], check=True)
        paths = filter(None, [site, os.getenv("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
        environment |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        for stage in args.stages or STAGES:
            command = [sys.executable, "-m", STAGES[stage], stage, args.device]
            if args.model and STAGES[stage].endswith("speed"):
                command.append(args.model)
            start = time.monotonic()
            outcomes.append(
                run_stage(command, environment, args.output / f"{stage}.txt", STAGE_SECONDS)
            )
            line = f"The stage {stage} {outcomes[-1]} after {time.monotonic() - start:.0f} s"
            print(line, flush=True)
            with (args.output / f"{stage}.txt").open("a") as file:
                print(line, file=file)
    sys.exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    main()
