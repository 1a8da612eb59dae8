import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

import rollout
from rollout.models.transformers.listed import MODEL_TYPES
from tests import oracle, tiny
from tests.models.checking import PROMPTS, check
from tests.tiny import SETTINGS


@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_supported_type_matches_its_own_forward(model_type, attention):
    check(tiny.hf(model_type, attention=attention, **SETTINGS.get(model_type, {})))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "hidden_size": 192}),
        ("qwen2", {"hidden_size": 192, "intermediate_size": 200}),  # fused, with biases
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
        ("falcon", {"multi_query": False, "parallel_attn": False}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}}),
        ("cohere", {"use_qk_norm": True}),
        ("gemma3_text", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5}),
    ],
)
def test_variants_match_their_own_forward(model_type, settings):
    check(tiny.hf(model_type, **settings))


def test_longrope_stops_at_its_original_context_and_keeps_its_buffers():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    model = tiny.hf("phi3", rope_parameters=rope, original_max_position_embeddings=24)
    oracle.logits(model, [1] * 40)  # switches its frequencies to the long ones
    frequencies = model.model.rotary_emb.inv_freq.clone()
    out = rollout.generate(model, PROMPTS, max_new_tokens=15)
    assert torch.equal(model.model.rotary_emb.inv_freq, frequencies)
    assert out.lengths.tolist() == [11, 15, 15]
    oracle.assert_matches(model, PROMPTS, out)


def test_dynamic_rotary_matches_after_a_longer_forward():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = tiny.hf("llama", rope_parameters=rope, max_position_embeddings=24)
    oracle.logits(model, [1] * 60)
    out = rollout.generate(model, PROMPTS, max_new_tokens=15)
    assert out.lengths.tolist() == [11, 15, 15]
    oracle.assert_matches(model, PROMPTS, out)


@pytest.mark.parametrize("use_dora", [False, True])
def test_peft_adapters_are_live_whether_on_off_or_merged(use_dora):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"], r=4, use_dora=use_dora
    )
    model = tiny.randomize(peft.get_peft_model(tiny.wide_llama(), config))
    adapted = check(model)
    with model.disable_adapter():
        assert oracle.worst_error(model, PROMPTS, adapted) > 0.05
        check(model)
    model.merge_adapter()
    check(model)


@pytest.mark.parametrize("method", ["IA3Config", "LoHaConfig", "LoKrConfig"])
def test_other_per_token_peft_methods_match(method):
    peft = pytest.importorskip("peft")
    extra = {"feedforward_modules": []} if method == "IA3Config" else {}
    config = getattr(peft, method)(target_modules=["v_proj"], **extra)
    check(tiny.randomize(peft.get_peft_model(tiny.llama(), config)))


def test_prompt_tuning_is_refused():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="PROMPT_TUNING"):
        rollout.Engine(peft.get_peft_model(tiny.llama(), config))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("bert", {}), ("gemma3_text", {"use_bidirectional_attention": True})],
)
def test_a_model_that_is_not_causal_is_refused(model_type, settings):
    with pytest.raises(ValueError, match="depend on the tokens after it"):
        rollout.Engine(tiny.hf(model_type, **settings))


@pytest.mark.parametrize("auto_class", [AutoModel, AutoModelForSequenceClassification])
def test_a_model_without_a_language_head_is_refused(llama, auto_class):
    with pytest.raises(TypeError, match="not a causal language model"):
        rollout.Engine(auto_class.from_config(llama.config))


def test_what_is_attached_to_pefts_wrapper_applies():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    model = tiny.randomize(peft.get_peft_model(tiny.llama(), config))
    model.register_forward_hook(lambda _, inputs, out: type(out)(logits=out.logits / 2))
    check(model)
