"""Shows what a classifier reads, since a reward model in the wrong format scores all alike."""

from collections.abc import Sequence
from typing import Any

from rollout.app.output.terminal import say
from rollout.errors import literal
from rollout.rewards.function import Reward
from rollout.rewards.models import classifier

_SHOWN_AT_EACH_END = 300  # characters


def show_reward_inputs(rewards: Sequence[Reward], prompt: Any) -> None:
    for reward in rewards:
        if isinstance(reward.function, classifier):
            text = reward.function.input_text(prompt, "COMPLETION")
            if len(text) > 2 * _SHOWN_AT_EACH_END:
                text = f"{text[:_SHOWN_AT_EACH_END]} ... {text[-_SHOWN_AT_EACH_END:]}"
            say(f"The reward {reward.name} reads a sample as {literal(text)}")
