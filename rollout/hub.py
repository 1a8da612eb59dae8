"""Models and tokenizers by name, as components for configs.

A name is one on huggingface.co, or a local folder in the same format. It may hold only peft's
adapters, which are then put on the base that they name.
"""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    BitsAndBytesConfig,
    logging,
)

from rollout.errors import InputError
from rollout.internals.transformers import ignore_unexpected_weights
from rollout.models.processing import is_processor
from rollout.models.stages import LayerChoice
from rollout.models.transformers.adapters import AdapterFolder, has_tokenizer, is_adapter_folder

__all__ = ["processor", "tokenizer", "torchtune_model", "transformers_model", "value_model"]

Layers = LayerChoice | None  # with which a recipe loads only some of a model's layers


def tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    """The transformers tokenizer of ``name``."""
    return _load(AutoTokenizer, _with_a_tokenizer(name), trust_remote_code=trust_remote_code)


def processor(name: str, trust_remote_code: bool = False, **image_settings: Any) -> Any:
    """The transformers processor of ``name``, which stands for a tokenizer and also takes images.

    Args:
        image_settings: Those of its image processor, such as ``do_image_splitting`` or ``size``.
    """
    name = _with_a_tokenizer(name)
    try:
        loaded = _load(AutoProcessor, name, trust_remote_code=trust_remote_code, **image_settings)
    except ImportError as error:
        raise InputError(f"the processor of {name} needs more: {str(error).strip()}") from error
    if not is_processor(loaded):
        raise InputError(f"{name} has no processor of images")
    known = sorted(loaded.image_processor.valid_kwargs.__annotations__)
    if unknown := [key for key in image_settings if key not in known]:
        raise InputError(f"{unknown[0]} is no setting of its images. Those are {', '.join(known)}.")
    return loaded


def _with_a_tokenizer(name: str) -> str:
    lacks_one = is_adapter_folder(name) and not has_tokenizer(name)
    return AdapterFolder(name).base if lacks_one else name


def processor_if_any(name: str, trust_remote_code: bool = False) -> Any:
    """A checkpoint's processor, or ``None`` if it has none that loads."""
    with suppress(Exception):  # text needs neither a config nor a processor
        base = AdapterFolder(name).base if is_adapter_folder(name) else name
        if _has_vision_tower(_load(AutoConfig, base, trust_remote_code=trust_remote_code)):
            return processor(name, trust_remote_code)
    return None


def transformers_model(
    name: str, trust_remote_code: bool = False, load_in_4bit: bool = False, *, _only: Layers = None
) -> nn.Module:
    """The transformers causal LM ``name``, in torch's default dtype, with any vision tower.

    Args:
        trust_remote_code: Run the Python files that come with the model.
        load_in_4bit: Quantise the linear layers to NF4 with bitsandbytes, as for QLoRA.
    """
    if is_adapter_folder(name):
        adapters = AdapterFolder(name)
        with _naming(adapters):
            base = transformers_model(adapters.base, trust_remote_code, load_in_4bit)
        return adapters.on(base)
    options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
    config = _load(AutoConfig, name, **options)
    auto_class = AutoModelForImageTextToText if _has_vision_tower(config) else AutoModelForCausalLM
    loader = _with_some_layers(auto_class, config, _only, trust_remote_code)
    if load_in_4bit:
        options |= _options_for_4_bits()
    return _load_complete(loader, name, "causal language model", **options)


def _has_vision_tower(config: Any) -> bool:
    """For some such checkpoints, ``AutoModelForCausalLM`` would drop the tower."""
    whole_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    return whole_class is not None and whole_class.__name__ in (config.architectures or ())


def _options_for_4_bits() -> dict[str, Any]:
    if find_spec("bitsandbytes") is None:
        raise InputError("load_in_4bit needs bitsandbytes: pip install 'rollout[qlora]'")
    quantisation = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.get_default_dtype(),
    )
    return {"quantization_config": quantisation, "device_map": {"": torch.get_default_device()}}


def _with_some_layers(
    auto_class: Any, config: Any, stage: Layers, trust_remote_code: bool = False
) -> Any:
    """A class that builds only the chosen layers, so that transformers reads only their weights."""
    if stage is None:
        return auto_class
    with torch.device("meta"):  # only to learn its class
        empty = auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
    model_class: Any = type(empty)

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        model_class.__init__(self, *arguments, **options)  # on the meta device
        stage.cut_layers(self)

    members = {"__init__": __init__, "__module__": model_class.__module__}
    stage_class = type(model_class.__name__, (model_class,), members)
    ignore_unexpected_weights(stage_class, r"\.\d+\.")  # those of the other layers
    return stage_class


def value_model(name: str, trust_remote_code: bool = False, *, _only: Layers = None) -> nn.Module:
    """``name`` as a transformers model with one output. A language model gets a head of zeros."""
    if is_adapter_folder(name):
        if ((adapters := AdapterFolder(name)).outputs or 1) > 1:
            raise InputError(f"{name} has {adapters.outputs} outputs, and needs to have one")
        with _naming(adapters):
            base = value_model(adapters.base, trust_remote_code)
        return _as_classifier(adapters, base)
    config = _load(AutoConfig, name, trust_remote_code=trust_remote_code)
    if not (trust_remote_code or type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING):
        raise InputError(
            f"transformers has no class with one output for {config.model_type}. For PPO, leave "
            "value_model out, which puts a head on the policy."
        )
    if config.num_labels > 1 and "Classification" in str(config.architectures):
        raise InputError(f"{name} has {config.num_labels} outputs, and needs to have one")
    config.num_labels = 1
    loader = _with_some_layers(AutoModelForSequenceClassification, config, _only, trust_remote_code)
    options = {"config": config, "trust_remote_code": trust_remote_code}
    return _load_complete(loader, name, "value model", ("score.weight",), **options)


def sequence_classifier(name: str, stage: Layers = None) -> Any:
    """The model of ``rollout.rewards.classifier``."""
    if is_adapter_folder(name):
        if (adapters := AdapterFolder(name)).outputs is None:
            raise InputError(f"{name} has adapters, and no classifier's head")
        with _naming(adapters):
            config = _load(AutoConfig, adapters.base)
            config.num_labels = adapters.outputs
            auto_class = AutoModelForSequenceClassification
            base = _load_complete(
                auto_class, adapters.base, "classifier", adapters.rows, config=config
            )
        model = _as_classifier(adapters, base).merge_and_unload()  # in fp32, nothing is lost
        model.name_or_path = name  # where its tokenizer is
        return model
    loader = _with_some_layers(AutoModelForSequenceClassification, _load(AutoConfig, name), stage)
    return _load_complete(loader, name, "classifier")


def _as_classifier(adapters: AdapterFolder, base: Any) -> Any:
    """It is read at the last token that is not its pad id, which only the tokenizer has kept."""
    if (
        has_tokenizer(adapters.name)
        and (pad_id := tokenizer(adapters.name).pad_token_id) is not None
    ):
        base.config.get_text_config().pad_token_id = pad_id
    return adapters.on(base, is_classifier=True)


@contextmanager
def _naming(adapters: AdapterFolder) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.prefix(f"the base in {adapters.name}/adapter_config.json: ")
        raise


def _load_complete(
    auto_class: Any, name: str, kind: str, may_lack: Collection[str] = (), **options: Any
) -> Any:
    """Load a model whose checkpoint must have every weight, as transformers fills gaps at random.

    The weights that it ``may_lack`` become zeros.
    """
    options |= {"dtype": torch.get_default_dtype(), "output_loading_info": True}
    verbosity = logging.get_verbosity()
    try:
        if may_lack:  # it would warn of the very head that is expected to be new
            logging.set_verbosity_error()
        model, report = _load(auto_class, name, **options)
    finally:
        logging.set_verbosity(verbosity)
    for key in sorted(report["missing_keys"]):
        if key not in may_lack:
            raise InputError(f"{name} is not a whole {kind}: it has no {key}")
        nn.init.zeros_(model.get_parameter(key))
    return model


def torchtune_model(name: str, *, _only: Layers = None) -> nn.Module:
    """The Llama-architecture model ``name`` as a torchtune model, in torch's default dtype."""
    from rollout.models.torchtune import loading

    if is_adapter_folder(name):
        raise InputError(f"{name} has peft's adapters, so use rollout.hub.transformers_model")
    config = _load(AutoConfig, name)
    if not loading.is_plain_llama(config):
        raise InputError(
            f"{name} does not have the plain Llama architecture that rollout.hub.torchtune_model "
            "builds. Use rollout.hub.transformers_model, or a torchtune builder and a checkpointer."
        )
    return loading.from_llama(config, lambda: transformers_model(name, _only=_only), _only)


STAGE_LOADERS = (transformers_model, torchtune_model, value_model)


def _load(auto_class: Any, name: str, **options: Any) -> Any:
    if str(name).startswith((".", "/", "~")) and not Path(name).expanduser().exists():
        raise InputError(f"cannot load {name!r}: there is no such folder")
    try:
        return auto_class.from_pretrained(str(Path(name).expanduser()), **options)
    except OSError as error:
        raise InputError(
            f"cannot load {name!r} from a folder or huggingface.co: {error}"
        ) from error
