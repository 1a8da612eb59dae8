"""Components for training runs on a tiny model."""

import asyncio
import os
import random
import signal
import time
from pathlib import Path

import torch

calls = 0
SEEN = []


def wanted(*, completions, letters, **_):
    """The share of a completion that is made of its row's ``letters``."""
    pairs = zip(completions, letters, strict=True)
    return [sum(c in allowed for c in text) / max(4, len(text)) for text, allowed in pairs]


def noisy(*, completion_ids):
    """It draws from the global generators, as a user's code may."""
    return [sum(ids) % 7 + random.random() + torch.rand(()).item() for ids in completion_ids]


def spy(*, prompts, completions, prompt_ids, completion_ids, **columns):
    SEEN.append({"prompts": prompts, "ids": prompt_ids, "tokens": completion_ids, **columns})
    return [float(sum(ids) % 5) for ids in completion_ids]


def trouble(*, completions):
    """0, until the call that the environment names."""
    global calls
    calls += 1
    kind, _, when = os.environ.get("TROUBLE", "").partition(" ")
    if when and calls >= int(when):
        if kind.startswith("SIG"):
            signal.raise_signal(getattr(signal, kind))
        return {"nan": [torch.nan] * len(completions), "short": [0]}[kind]
    return [0] * len(completions)


def sleep_at(*, completions, call):
    """Tell a waiting test that the run has come this far, and wait to be killed."""
    global calls
    calls += 1
    if calls == call:
        Path("reached").touch()
        signal.pause()
    return [0] * len(completions)


def sleep_in_step(*, completions, trainer_state, step):
    if trainer_state.global_step == step:
        Path("reached").touch()
        signal.pause()
    return [0] * len(completions)


def echo(turn, prompt, letters, fails_on=None):
    """Two replies, whose lengths depend on the row."""
    if fails_on is not None and fails_on in prompt and turn.tokens[-1] % 2:
        raise OSError("the tool is down")
    return [letters[: 1 + len(prompt) % 3], {"role": "user", "content": "?"}, None][turn.number]


def broken(turn):
    raise OSError("the tool is down")


def own_loss(batch, *, beta=1.0):
    """It uses all of its inputs, and is 0 / 0 for a sample that is masked."""
    ratio = (batch.logprobs - batch.old_logprobs).exp()
    surprise = (batch.sampler_logprobs * batch.mask).sum(1, keepdim=True)
    per_sample = (batch.entropy * batch.mask).sum(1, keepdim=True) / batch.mask.sum(1, keepdim=True)
    losses = -beta * batch.advantages * ratio + 0.01 * surprise * per_sample
    metrics = {"beta": beta, "tokens": batch.rollouts.lengths, "entropy": batch.entropy}
    return losses, metrics


def own_advantage(*, rewards, groups):
    return rewards - rewards.median() + 0.1 * groups


def is_even(*, completion_ids):
    return [float(ids[0] % 2 == 0) for ids in completion_ids]


def turns(*, conversations):
    return [len(conversation) + len(conversation[0]["content"]) for conversation in conversations]


def often_equal(*, completion_ids):
    return [float(len(ids) > 3) for ids in completion_ids]


async def often_equal_later(*, completion_ids):
    await asyncio.sleep(0.3)
    return often_equal(completion_ids=completion_ids)


def slow_echo(turn, prompt, letters):
    """It takes another time in each run, and notes each call."""
    time.sleep(random.SystemRandom().random() / 50)
    SEEN.append((turn.index, turn.number))
    return echo(turn, prompt, letters)


class Counting:
    """An environment with a life cycle. Its reward is the number of turns that it has seen."""

    def __init__(self, fails_in=None):
        self._fails_in, self._turns = fails_in, 0
        SEEN.append("made")

    def reset(self, letters):
        return f" Use {letters[: random.randint(1, 3)]}."

    async def step(self, turn):
        assert turn.number == self._turns
        self._turns += 1
        return "more" if turn.tokens[-1] % 3 else None

    def get_reward(self):
        if self._fails_in == "get_reward":
            raise OSError("the server is down")
        return self._turns

    def close(self):
        SEEN.append("closed")


def falling(*, completions, trainer_state):
    """Its best evaluation is that of step 1."""
    return [-abs(trainer_state.global_step - 1)] * len(completions)
