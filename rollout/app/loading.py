"""A config's models, on its device and in its dtype."""

from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from torchtune import training
from torchtune.modules import peft

from rollout import components, hub
from rollout.components import COMPONENT, Node
from rollout.distributed import groups as ranks
from rollout.models import adapt
from rollout.models.stages import Elsewhere, Stage

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_BUILDERS = "torchtune.models."  # their weights are random


def check_model(
    key: str, model: Node, checkpointer: Node | None, checkpointer_key: str = "checkpointer"
) -> None:
    components.check(key, model)
    if checkpointer is not None:
        components.check(checkpointer_key, checkpointer, supplied=["output_dir"])
    elif model[COMPONENT].startswith(_BUILDERS):
        raise ValueError(
            f"{key}: {model[COMPONENT]} builds a model with random weights, so the config needs a "
            f"{checkpointer_key}"
        )


def choose_dtype(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {name!r}")
    return DTYPES[name]


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        problem = str(error).partition("\n")[0]
        raise ValueError(f"device: {name} is not available here: {problem}") from error


class Loader:
    """Loads the models of one run."""

    def __init__(self, device: str, dtype: str, folder: Path) -> None:
        self.device, self.dtype, self.folder = choose_device(device), choose_dtype(dtype), folder
        self.checkpointers: dict[str, Any] = {}  # by their keys
        self._scalars: list[tuple[str, int, int]] = []  # each one's key, vocabulary and context

    def load(
        self,
        key: str,
        node: Node,
        checkpointer: Node | None,
        checkpointer_key: str = "checkpointer",
        *,
        new_head: bool = False,
        stage: Stage | None = None,
        to_shard: bool = False,
    ) -> nn.Module:
        """With ``new_head``, the checkpoint may be a language model's, whose head is left out.

        On several ranks, a model ``to_shard`` stays on the CPU. FSDP2 moves it a layer at a time.
        """
        with training.set_default_dtype(self.dtype):
            model = components.build(key, node) if stage is None else _build_stage(key, node, stage)
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"{key}: {node[COMPONENT]} returned a {type(model).__name__}, not a model"
            )
        if stage is not None:
            stage.cut_layers(model)
        if checkpointer is not None:
            source = components.build(checkpointer_key, checkpointer, output_dir=str(self.folder))
            self.checkpointers[checkpointer_key] = source
            try:
                _load_weights(model, source.load_checkpoint()[training.MODEL_KEY], new_head)
            except Exception as error:  # from the files, or from converting their keys
                raise ValueError(
                    f"{checkpointer_key}: its weights do not fit {key}: {error}"
                ) from error
        # Weights only: a cast of the whole model would round its rotary tables as well.
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(self.dtype)
        _require_same_weights(key, model, stage)
        if not (to_shard and ranks.count() > 1):
            model = model.to(self.device)
        if stage is not None:
            stage.drop_tables(model)
        return model

    def load_scalar(
        self, key: str, node: Node, checkpointer: Node | None, *, new_head: bool = False
    ) -> nn.Module:
        """A reward model, or with ``new_head`` a value model."""
        checkpointer = without_output_dir(checkpointer)
        model = self.load(
            key,
            node,
            checkpointer,
            f"the checkpointer of {key}",
            new_head=new_head,
            to_shard=new_head,
        )
        try:
            shadow = adapt(model, scalar=True)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{key}: {str(error).removeprefix('model: ')}") from error
        self._scalars.append((key, shadow.vocab_size, shadow.context))
        return model

    def require_scalars_read(self, ids: int, length: int) -> None:
        """Value and reward models get the policy's own tokens."""
        for key, vocab_size, context in self._scalars:
            if vocab_size < ids:
                raise ValueError(
                    f"{key} knows {vocab_size} tokens, and the policy can sample {ids}"
                )
            if context < length:
                raise ValueError(
                    f"{key} has a context of {context}, and the longest prompt with "
                    f"max_generated_tokens needs {length}"
                )


def without_output_dir(checkpointer: Node | None) -> Node | None:
    """All that a training run writes goes into the run's own folder."""
    return checkpointer and {k: v for k, v in checkpointer.items() if k != "output_dir"}


def _build_stage(key: str, node: Node, stage: Stage) -> Any:
    """Without the memory of other stages' layers, unless the component is the user's own."""
    if (build := hub.STAGED.get(components.resolve(key, node))) is not None:
        with components.blamed(key, node):
            return build(**components.arguments(node), stage=stage)
    if not node[COMPONENT].startswith(_BUILDERS):
        return components.build(key, node)
    with init_empty_weights(include_buffers=False):  # its checkpointer brings the weights
        return components.build(key, node)


def _require_same_weights(key: str, model: nn.Module, stage: Stage | None) -> None:
    """FSDP2 keeps each rank's own slice, so a stale copy on one machine would be mixed in."""
    if ranks.count() == 1:
        return
    flat = (x.detach().flatten() for x in model.parameters() if type(x) is nn.Parameter)
    digest = sha256(repr([x[:: len(x) // 16 + 1].tolist() for x in flat]).encode()).digest()
    digests = ranks.everyones(digest)
    for rank, own in enumerate(digests):
        if own != digests[first := rank % (stage.count if stage else 1)]:
            raise ValueError(f"{key} has other weights on rank {rank} than on rank {first}")


def _load_weights(model: nn.Module, weights: dict[str, Any], new_head: bool) -> None:
    fresh = {  # a base model's checkpoint has no adapters
        name: torch.zeros_like(weight, device="cpu") if weight.is_meta else weight
        for name, weight in peft.get_adapter_params(model).items()
    }
    others = tuple(f"{name}." for name, x in model.named_modules() if isinstance(x, Elsewhere))
    weights = {name: weight for name, weight in weights.items() if not name.startswith(others)}
    head = dict(model.named_parameters()).get("output.weight")
    if new_head and head is not None and len(weights.get("output.weight", ())) != len(head):
        weights["output.weight"] = torch.zeros_like(head)
    model.load_state_dict(fresh | weights, assign=any(x.is_meta for x in model.parameters()))
    for name, module in model.named_modules():
        if isinstance(module, peft.DoRALinear) and f"{name}.magnitude" not in weights:
            module.initialize_dora_magnitude()
