"""Tiny models, saved as those from the hub are."""

import json
from pathlib import Path

from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoModelForSequenceClassification

from rollout import hub
from tests import tiny
from tests.models import every_type, tiny_configs


def save_classifier(folder, tokenizer, model_type="llama", **settings):
    auto = AutoModelForSequenceClassification
    model = tiny.hf(model_type, auto=auto, vocab_size=tiny.BYTE_VOCAB, **settings)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


REMOTE_CODE = """
import torch
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class RunningMeanConfig(PretrainedConfig):
    model_type = "running_mean"


class RunningMean(PreTrainedModel):
    config_class = RunningMeanConfig

    def __init__(self, config):
        super().__init__(config)
        self.embedding = torch.nn.Embedding(258, 16)
        self.layers = torch.nn.ModuleList([torch.nn.Linear(16, 16) for _ in range(2)])
        self.lm_head = torch.nn.Linear(16, 258)
        self.post_init()

    def forward(self, input_ids, **_):
        hidden = self.embedding(input_ids)
        for layer in self.layers:
            hidden = hidden + layer(hidden.cumsum(1)).tanh()
        return CausalLMOutput(logits=self.lm_head(hidden))
"""


def save_tiny(model_type, tokenizer, monkeypatch, folder="model"):
    """As its authors do: with the vision tower, if it has one."""
    monkeypatch.setattr(tiny, "VOCAB", tiny.BYTE_VOCAB)
    if model_type in ("gemma3", "qwen3_5"):
        config = tiny_configs.tiny_config(every_type.CONFIG_MAPPING[model_type])
        model = tiny.randomize(AutoModelForImageTextToText.from_config(config))
    else:
        model = every_type.build(model_type)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return load_file(Path(folder, "model.safetensors"))


def save_remote_code(folder, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "cache"))
    (folder / "code.py").write_text(REMOTE_CODE)
    classes = {"AutoConfig": "code.RunningMeanConfig", "AutoModelForCausalLM": "code.RunningMean"}
    config = {"model_type": "running_mean", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    config = hub.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    model = hub.AutoModelForCausalLM.from_config(config, trust_remote_code=True)
    tiny.randomize(model).save_pretrained(folder)
