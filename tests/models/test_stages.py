"""Stages of a model, chained by hand in one process."""

import copy

import pytest
import torch
from safetensors.torch import save_file

from rollout.config.loader import ModelSource
from rollout.kernels.reference.attention import causal_attention
from rollout.kernels.tuning import tune
from rollout.models import make_shadow
from rollout.models.shadow import ModelInput
from rollout.models.stages import Stage, layers_of, own_layers
from rollout.models.transformers.listed import MODEL_TYPES
from tests import oracle, tiny
from tests.tiny import SETTINGS

(IDS,) = tiny.prompts(17)


@torch.no_grad()
def assert_chain_matches(model, parts):
    batch, output = ModelInput(torch.tensor(IDS), torch.arange(17), torch.arange(17)), None
    for part in parts:
        shadow = make_shadow(part)
        tune(shadow)
        shadow.receive_hidden = lambda like, hidden=output: hidden.view_as(like)
        output = shadow.logits(batch, causal_attention)
    torch.testing.assert_close(output, oracle.logits(model, IDS), atol=1e-4, rtol=0)


def cut(model, count):
    for index in range(count):
        stage, part = Stage(index, count), copy.deepcopy(model)
        stage.cut_layers(part)
        stage.drop_unused_weights(part)
        yield part


def held_bytes(model):
    return sum(weight.untyped_storage().nbytes() for weight in model.parameters())


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_stages_of_every_transformers_type_make_up_its_forward(model_type):
    settings = dict(SETTINGS.get(model_type, {}))
    if "layer_types" in settings:
        settings["layer_types"] = settings["layer_types"] * 2
    model = tiny.hf(model_type, num_hidden_layers=4, **settings)
    assert_chain_matches(model, cut(model, 3))


@pytest.mark.parametrize("family", ["llama3_2", "mistral", "gemma2"])
def test_the_stages_of_a_torchtune_model_make_up_its_forward(family):
    model = tiny.tune(family, num_layers=3)
    assert_chain_matches(model, cut(model, 3))


@pytest.mark.parametrize("vocab", [tiny.VOCAB, 5000])
@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_each_layer_is_on_one_stage_and_each_stage_has_one(count, vocab):
    model = tiny.hf("llama", num_hidden_layers=5, vocab_size=vocab)
    parts = list(cut(model, count))
    held = [own_layers(layers_of(part)) for part in parts]
    assert all(held)
    assert [index for own in held for index in own] == list(range(5))
    assert sum(map(held_bytes, parts)) < 1.01 * held_bytes(model)


def test_a_hook_that_mixes_tokens_is_refused_on_an_earlier_stage():
    first, _ = cut(tiny.llama(), 2)
    first.model.layers[0].register_forward_hook(lambda _, __, x: x + x.mean(1, keepdim=True))
    with pytest.raises(ValueError, match="depend on its neighbours"):
        assert_chain_matches(tiny.llama(), [first])


@pytest.mark.parametrize(
    "source", ["transformers_model", "torchtune_model", "llama3", "lora_llama3"]
)
def test_a_stage_loads_no_layer_of_another(source, tmp_path, monkeypatch):
    pytest.importorskip("torchtune")
    from rollout.config.loader import Loader

    model, checkpointer = tiny.llama(), None
    model.save_pretrained(tmp_path)
    node = {"_component_": f"rollout.hub.{source}", "name": str(tmp_path)}
    if "llama3" in source:
        save_file(model.state_dict(), tmp_path / "model.safetensors")
        node = {"_component_": f"torchtune.models.llama3.{source}", "vocab_size": tiny.VOCAB}
        node |= {"num_layers": 2, "num_heads": 4, "num_kv_heads": 2, "embed_dim": 32}
        node |= {"intermediate_dim": 64, "max_seq_len": 128, "rope_base": 10_000, "norm_eps": 1e-6}
        if "lora" in source:
            node |= {"lora_attn_modules": ["q_proj"], "lora_rank": 2, "lora_alpha": 4}
        checkpointer = {
            "_component_": "torchtune.training.FullModelHFCheckpointer",
            "checkpoint_dir": str(tmp_path),
            "checkpoint_files": ["model.safetensors"],
            "model_type": "LLAMA3",
        }
    real, dropped = Stage.cut_layers, []

    def cut_layers(self, whole):
        before = list(layers_of(whole))
        real(self, whole)
        dropped.extend(
            x for layer in set(before) - set(layers_of(whole)) for x in layer.parameters()
        )

    monkeypatch.setattr(Stage, "cut_layers", cut_layers)
    loader = Loader("cpu", "fp32", tmp_path.with_name(f"{tmp_path.name}-out"))
    parts = [
        loader.load(ModelSource("model", node, checkpointer), stage=Stage(i, 2)) for i in range(2)
    ]
    assert dropped
    assert all(weight.is_meta for weight in dropped)
    assert_chain_matches(model, parts)
