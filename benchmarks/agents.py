"""Agents through the server.

``speed``  ``turns`` through OpenAI's client, beside ``environment=`` and ``transformers serve``
``load``   2,000 episodes on a tiny model, 256 at once, of which a tenth crash, hang or disconnect
"""

import argparse
import asyncio
import os
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median
from threading import active_count
from typing import Any

import openai
import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import rollout
from benchmarks import turns, workloads
from benchmarks.measure import in_new_process
from benchmarks.turns import NEW_TOKENS, TEMPERATURE, TURNS, Game
from rollout import hub
from rollout.data.examples import Example
from rollout.data.task import Task
from rollout.engine.options import EngineOptions, Options
from rollout.engine.session import Session
from rollout.environments.per_sample import Environments, EpisodeOptions
from rollout.models.tokenizers import wrap_tokenizer
from rollout.offline.generation import play

ROWS, EPISODES, AT_ONCE = 32, 2000, 256


async def converse(game: Game, row: int, url: str, key: str, model: str) -> int:
    """As in ``turns``, the replies count toward a row's tokens. Returns those that were sampled."""
    chat: Any = list(game.chats[row])
    limit, sampled = len(game.encode(chat)) + NEW_TOKENS, 0
    async with openai.AsyncOpenAI(base_url=url, api_key=key, timeout=3600) as client:
        for number in range(TURNS):
            if (room := limit - len(game.encode(chat))) <= 0:
                break
            reply: Any = await client.chat.completions.create(
                model=model, messages=chat, max_tokens=room, stop=["."], temperature=TEMPERATURE
            )
            sampled += reply.usage.completion_tokens
            chat.append({"role": "assistant", "content": reply.choices[0].message.content})
            if reply.choices[0].finish_reason == "length":
                break
            chat += await asyncio.to_thread(game.reply, row, number) or []
    return sampled


def all_at_once(game: Game, targets: list[tuple[str, str]], model: str) -> tuple[int, float]:
    async def run() -> list[int]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(ROWS))
        return await asyncio.gather(*(converse(game, i, *x, model) for i, x in enumerate(targets)))

    start = time.perf_counter()
    return sum(asyncio.run(run())), time.perf_counter() - start


def measure(name: str, args: argparse.Namespace, seed: int) -> tuple[int, float]:
    game = Game(args.data, args.model, "cpu", ROWS)
    if name == "transformers serve":
        return with_transformers(game, args.model, args.peer_options.split())
    turns.ours(game, [[5] * 8, [6] * 7], [3, 3], 0)
    start = time.perf_counter()
    if name == "environment=":
        return turns.inside(game, seed), time.perf_counter() - start
    engine = rollout.Engine(game.model, tokenizer=game.tokenizer)
    with engine.serve(max_new_tokens=NEW_TOKENS, temperature=TEMPERATURE, seed=seed) as server:
        episodes = [server.episode() for _ in range(ROWS)]
        tokens, _ = all_at_once(game, [(x.base_url, x.api_key) for x in episodes], "policy")
        assert server.take(episodes).response_mask.sum() == tokens
        return tokens, time.perf_counter() - start


def with_transformers(game: Game, model: str, options: list[str]) -> tuple[int, float]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        str(Path(sys.executable).with_name("transformers")),
        "serve",
        model,
        "--continuous-batching",
    ]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    url = f"http://127.0.0.1:{port}/v1"
    with subprocess.Popen([*command, *options], stdout=subprocess.DEVNULL) as process:
        try:
            client = openai.OpenAI(base_url=url, api_key="none", max_retries=30)
            client.chat.completions.create(model=model, messages=game.chats[0], max_tokens=3)  # type: ignore[arg-type]
            return all_at_once(game, [(url, "none")] * ROWS, model)
        finally:
            process.terminate()


def speed(args: argparse.Namespace) -> None:
    rates: dict[str, list[float]] = {name: [] for name in args.loops}
    for seed in range(args.runs):
        for name, own in rates.items():
            tokens, seconds = in_new_process(measure, name, args, seed)
            own.append(tokens / seconds)
            print(f"{name}: {tokens} tokens in {seconds:.1f} s, {own[-1]:.1f} a second", flush=True)
    for name, own in rates.items():
        print(f"Engine.serve is {median(rates['Engine.serve']) / median(own):.2f} times {name}")


def troubled(episode: Any, trouble: str | None) -> float:
    messages: Any = [{"role": "user", "content": episode.api_key[:12]}]
    with openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        for _ in range(3):
            reply = client.chat.completions.create(model="policy", messages=messages, max_tokens=8)
            messages += [reply.choices[0].message, {"role": "user", "content": "Go on."}]
            if trouble == "disconnects":
                with client.chat.completions.create(
                    model="policy", messages=messages, stream=True
                ) as stream:
                    next(stream)
            if trouble == "crashes":
                raise OSError("it has crashed")
            while trouble == "hangs":
                time.sleep(1)
    return 1.0


def load(args: argparse.Namespace) -> None:
    tokenizer = wrap_tokenizer(hub.tokenizer(args.model))
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama", vocab_size=len(tokenizer.inner), **sizes)
    )
    rng, options = random.Random(0), Options(max_new_tokens=1500, seed=0)
    troubles = [
        rng.choice(["crashes", "hangs", "disconnects"]) if rng.random() < 0.1 else None
        for _ in range(EPISODES)
    ]
    limits = EpisodeOptions(episode_timeout=30)
    environments = Environments(tokenizer, options, agent=troubled, episode_options=limits)
    task = Task([Example("none", {"trouble": x}) for x in troubles], options, environments)
    session = Session(
        model,
        tokenizer,
        EngineOptions(max_batch_size=AT_ONCE),
        is_open_ended=True,
        keeps_histories=True,
    )
    outcomes, start = Counter[tuple[Any, ...]](), time.perf_counter()
    with closing(
        play(session, task, task.request(session.checker, task.examples), at_once=AT_ONCE)
    ) as updates:
        for episode in (x for update in updates for x in update.finished):
            outcomes[
                episode.example.columns["trouble"], episode.result, len(episode.calls or ())
            ] += 1
            if outcomes.total() % 250 == 0:
                memory = psutil.Process().memory_info().rss / 1e6
                seconds = time.perf_counter() - start
                held = f"{memory:.0f} MB, {active_count()} threads"
                print(f"{outcomes.total()} episodes: {seconds:.0f} s, {held}", flush=True)
    for (trouble, result, calls), count in sorted(outcomes.items(), key=str):
        print(f"{count} with the trouble {trouble} returned {result}, and have {calls} calls")


def main() -> None:
    loops = ["Engine.serve", "environment=", "transformers serve"]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.agents",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("data", type=workloads.data_folder, help="see docs/benchmarks.md")
    parser.add_argument("--parts", nargs="+", choices=("speed", "load"), default=["speed", "load"])
    parser.add_argument("--loops", nargs="+", choices=loops, default=loops)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer-options", default="--cb-max-memory-percent 0.1")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    for part in args.parts:
        {"speed": speed, "load": load}[part](args)


if __name__ == "__main__":
    main()
