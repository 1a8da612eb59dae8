"""A folder of peft's adapters, as TRL's trainers save it. It only names its base."""

import json
import re
import warnings
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.utils import cached_file

from rollout.errors import InputError

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_HEAD = re.compile(r"(score|classifier(\.out_proj)?)\.weight")
_VOCABULARY = re.compile(
    r"(.*\.)?(embed_tokens|wte|lm_head)\.((token_adapter\.)?base_layer\.)?weight"
)


def is_adapter_folder(name: str) -> bool:
    """It is none if it also has a model of its own, whose weights may not be the base's."""
    return _file_of(name, "config.json") is None and _file_of(name, _CONFIG) is not None


def has_tokenizer(name: str) -> bool:
    return _file_of(name, "tokenizer_config.json") is not None


class AdapterFolder:
    def __init__(self, name: str) -> None:
        self.name = str(Path(name).expanduser())

    @cached_property
    def base(self) -> str:
        path = Path(str(_file_of(self.name, _CONFIG)))
        if not (base := json.loads(path.read_bytes()).get("base_model_name_or_path")):
            raise InputError(f"{path} names no base model. Set its base_model_name_or_path.")
        return base

    @cached_property
    def rows(self) -> dict[str, int]:
        """The first size of each saved weight, by its name in the base model."""
        if (path := _file_of(self.name, _WEIGHTS)) is None:
            raise InputError(f"{self.name} has {_CONFIG}, and no {_WEIGHTS}")
        with safe_open(path, "pt") as tensors:
            shapes = {key: tensors.get_slice(key).get_shape() for key in tensors.keys()}  # noqa: SIM118
        return {key.removeprefix("base_model.model."): (x or [1])[0] for key, x in shapes.items()}

    @property
    def outputs(self) -> int | None:
        """Those of its classifier's head, if it has one."""
        return next((size for key, size in self.rows.items() if _HEAD.fullmatch(key)), None)

    def on(self, base: Any, *, is_classifier: bool = False) -> Any:
        """``base`` with these adapters, which are trainable. So is a classifier's head."""
        import peft

        tokens = next((x for key, x in self.rows.items() if _VOCABULARY.fullmatch(key)), None)
        if tokens not in (None, base.get_input_embeddings().num_embeddings):  # its run added some
            base.resize_token_embeddings(tokens, mean_resizing=False)
        config = peft.PeftConfig.from_pretrained(self.name)
        has_new_head = is_classifier and self.outputs is None
        if has_new_head:  # they were a language model's
            config.task_type = None
        elif self.outputs is not None and not is_classifier:
            raise InputError(f"{self.name} has a classifier's adapters, and no language model's")
        with warnings.catch_warnings():  # torchtune needs an old torchao, and no layer here uses it
            warnings.filterwarnings("ignore", "Found an incompatible version of torchao")
            warnings.filterwarnings("error", ".*missing adapter keys")  # they would stay random
            try:
                model = peft.PeftModel.from_pretrained(
                    base, self.name, config=config, is_trainable=True, torch_device="cpu"
                )
            except (UserWarning, RuntimeError, ValueError) as error:
                problem = f"do not fit their base {self.base}: {error!s:.300}"
                raise InputError(f"the adapters of {self.name} {problem}") from error
        if has_new_head:
            base.score.requires_grad_(True)
        return model


def _file_of(name: str, file: str) -> str | None:
    with suppress(OSError, ValueError):  # there is no such file, folder or name
        return cached_file(str(Path(name).expanduser()), file)
    return None
