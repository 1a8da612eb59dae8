"""A config's model, on its device and in its dtype."""

from pathlib import Path

import torch
from torch import nn
from torchtune import training

from rollout.harness import components
from rollout.harness.components import COMPONENT, Node

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def check_model(key: str, model: Node, checkpointer: Node | None) -> None:
    components.check(key, model)
    if checkpointer is not None:
        components.check("checkpointer", checkpointer, supplied=["output_dir"])
    elif model[COMPONENT].startswith("torchtune.models."):
        raise ValueError(
            f"{key}: {model[COMPONENT]} builds a model with random weights, so the config needs a "
            "checkpointer"
        )


def choose_dtype(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {name!r}")
    return DTYPES[name]


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        problem = str(error).partition("\n")[0]
        raise ValueError(f"device: {name} is not available here: {problem}") from error


def load_model(
    key: str, model: Node, checkpointer: Node | None, *, device: str, dtype: str, folder: Path
) -> nn.Module:
    with training.set_default_dtype(choose_dtype(dtype)):
        built = components.build(key, model)
    if not isinstance(built, nn.Module):
        raise TypeError(f"{key}: {model[COMPONENT]} returned a {type(built).__name__}, not a model")
    if checkpointer is not None:
        loader = components.build("checkpointer", checkpointer, output_dir=str(folder))
        try:
            built.load_state_dict(loader.load_checkpoint()[training.MODEL_KEY])
        except (RuntimeError, KeyError) as error:
            raise ValueError(f"checkpointer: its weights do not fit {key}: {error}") from error
    # Weights only: a cast of the whole model would round its rotary tables as well.
    for parameter in built.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(choose_dtype(dtype))
    return built.to(choose_device(device))
