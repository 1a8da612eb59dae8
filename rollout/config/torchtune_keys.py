"""The keys of torchtune's PPO config that are not also ours, translated once on loading."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from rollout.config import components
from rollout.config.components import COMPONENT, Node
from rollout.config.loader import ModelSource
from rollout.data.examples import Example
from rollout.errors import InputError
from rollout.models.tokenizers import TransformersTokenizer, wrap_tokenizer
from rollout.schema import Checked, option

NO_EFFECT = "A key of torchtune's, with no effect here."
IGNORED_KEYS = ("optimizer_in_bwd", "enable_kv_cache", "compile")
_CUDNN_MODES = ("default", "warn", "error", 0, 1, 2)


@dataclass(kw_only=True)
class TorchtuneKeys(Checked):
    num_steps: int | None = option(None, at_least=1, help="The run's length in samples.")
    cudnn_deterministic_mode: Any = option(None, choices=_CUDNN_MODES, help="As in torchtune.")
    profiler: Node | None = option(None, help="As in torchtune.")
    optimizer_in_bwd: bool | None = option(None, help=NO_EFFECT)
    enable_kv_cache: bool | None = option(None, help=NO_EFFECT)
    compile: bool | None = option(None, help=NO_EFFECT)

    def translate(self, cfg: Any) -> None:
        """The run's length is the shorter of ``max_steps`` and ``num_steps``."""
        training, samples = cfg.training, cfg.collecting.batch_size * cfg.sampling.n
        if self.num_steps is not None and training.max_steps != 0:
            if self.num_steps < samples:
                raise InputError(
                    f"num_steps counts samples, and {self.num_steps} is less than the {samples} of "
                    "one step. max_steps counts steps."
                )
            steps = self.num_steps // samples
            training.max_steps = min(steps, training.max_steps or steps)
        if self.profiler is not None:
            self.profiler = {COMPONENT: "torchtune.training.setup_torch_profiler", **self.profiler}
            components.check("profiler", self.profiler)

    def set_cudnn_mode(self) -> None:
        if self.cudnn_deterministic_mode is not None:
            torch.set_deterministic_debug_mode(self.cudnn_deterministic_mode)
            is_on = bool(torch.get_deterministic_debug_mode())
            torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = is_on, not is_on
            if is_on:  # cuBLAS is deterministic only with a fixed workspace
                os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"


@dataclass(kw_only=True)
class TorchtunePPOKeys(TorchtuneKeys):
    reward_and_value_model: Node | None = option(
        None, help="As in torchtune: one component that builds both of these models."
    )
    reward_checkpointer: Node | None = option(None, help="It loads that reward model.")

    def translate(self, cfg: Any) -> None:
        super().translate(cfg)
        key, model = "reward_and_value_model", self.reward_and_value_model
        if not model:
            if self.reward_checkpointer:
                raise InputError(f"reward_checkpointer needs a {key}")
            return
        ModelSource(key, model, self.reward_checkpointer, "reward_checkpointer").check()
        reward: Node = {COMPONENT: "rollout.rewards.reward_model", "model": model}
        reward["checkpointer"] = self.reward_checkpointer
        reward["batch_size"] = cfg.training.forward_batch_size
        cfg.first_rewards[key] = reward
        if not cfg.value_model:
            source = ModelSource(key, model, cfg.value_checkpointer, "value_checkpointer")
            cfg.models["value_model"] = source


def are_components(dataset: Any) -> bool:
    """Whether the key ``dataset`` names one of torchtune's datasets, or a list of them."""
    return isinstance(dataset, list) or (isinstance(dataset, dict) and COMPONENT in dataset)


def read_datasets(nodes: dict[str, Node], tokenizer: Any, **changes: Any) -> list[Example]:
    """Their ``tokens`` are the prompts. Each component also gets the arguments in ``changes``."""
    wrapped, examples = wrap_tokenizer(tokenizer), []
    if isinstance(wrapped, TransformersTokenizer):
        tokenizer = _AsTorchtuneTokenizer(wrapped)
    for key, node in nodes.items():
        suffix, arguments = "" if key == "dataset" else f" of {key}", components.arguments(node)
        with components.blamed(key, node):  # some read their rows only when asked
            rows = components.resolve(key, node)(tokenizer=tokenizer, **arguments | changes)
            for index in range(len(rows)):
                row, where = dict(rows[index]), f"dataset, row {index + 1}{suffix}"
                tokens = [int(token) for token in row.pop("tokens")]
                columns = {name: x for name, x in row.items() if name not in ("labels", "mask")}
                examples.append(Example(wrapped.decode(tokens), columns, where, formatted=tokens))
    if not examples:
        raise InputError("dataset holds no prompts")
    return examples


class _AsTorchtuneTokenizer:
    """What torchtune's text datasets ask of a tokenizer."""

    max_seq_len = None

    def __init__(self, tokenizer: TransformersTokenizer) -> None:
        self.tokenizer, self.eos_id = tokenizer, tokenizer.inner.eos_token_id

    def encode(self, text: str, add_bos: bool = True, add_eos: bool = True) -> list[int]:
        ids = self.tokenizer.encode(text)
        if not add_bos:
            ids = ids[len(self.tokenizer.start_ids) :]
        return [*ids, self.eos_id] if add_eos else ids
