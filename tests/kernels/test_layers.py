import pytest
import torch

import rollout
from tests import oracle, tiny

decoder_layer = pytest.importorskip("rollout.kernels.cpu.layers")
pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86 vectors"
)
PROMPTS = tiny.prompts(13, 2, 40)
OPTIONS = {"max_new_tokens": [20, 12, 4], "n": 3}  # 9, 6 and 3 live rows
MODELS = {
    "llama": lambda: tiny.hf("llama", attention_bias=True, mlp_bias=True),
    "mistral": lambda: tiny.hf("mistral", sliding_window=7),
    "qwen2": lambda: tiny.hf("qwen2"),
    "qwen3": lambda: tiny.hf("qwen3", head_dim=16),
    "torchtune llama2": lambda: tiny.tune("llama2"),
    "torchtune llama3_2": lambda: tiny.tune("llama3_2"),
    "torchtune qwen2": lambda: tiny.tune("qwen2"),
    "torchtune lora": lambda: tiny.tune("llama3_2", lora=True),
    "peft lora": lambda: tiny.with_peft_lora(tiny.hf("qwen2", **tiny.SETTINGS["qwen2"])),
    "peft lora on some": lambda: tiny.with_peft_lora(
        tiny.hf("qwen3", **tiny.SETTINGS["qwen3"]),
        target_modules=["q_proj", "v_proj", "up_proj"],
        rank_pattern={"v_proj": 2},
        use_rslora=True,
    ),
}


@pytest.fixture
def tuned_calls(monkeypatch):
    calls, real = [], decoder_layer.FusedLayer.__call__
    monkeypatch.setattr(
        decoder_layer.FusedLayer, "__call__", lambda *a: calls.append(1) or real(*a)
    )
    return calls


@pytest.mark.parametrize("name", MODELS)
def test_every_step_runs_tuned_layers_on_live_weights(name, layout, tuned_calls):
    engine = rollout.Engine(model := MODELS[name](), layout=layout)
    for seed in (1, 2):
        oracle.assert_matches(model, PROMPTS, engine.generate(PROMPTS, **OPTIONS))
        tiny.randomize(model, seed)
    assert len(tuned_calls) == 2 * 2 * 20  # calls, layers and steps


@pytest.mark.parametrize("name", MODELS)
def test_bf16_runs_tuned_layers_and_is_as_exact_as_the_models_own(name, tuned_calls):
    oracle.assert_half_precision_holds(MODELS[name](), torch.bfloat16, "packed")
    assert len(tuned_calls) >= 2 * 24  # with Intel's matrix unit, only the steps of few rows


def test_autocast_runs_tuned_layers_in_bf16_on_live_weights(model, tuned_calls):
    engine = rollout.Engine(model)
    for seed in (1, 2):
        with torch.autocast("cpu", torch.bfloat16):
            out = engine.generate(PROMPTS, **OPTIONS)
        assert 1e-3 < oracle.worst_error(model, PROMPTS, out) < 0.2
        tiny.randomize(model, seed)
    assert len(tuned_calls) >= 2 * 2 * 8


def test_a_processor_without_a_tile_runs_tuned_layers_for_a_few_rows(tuned_calls, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    model = tiny.wide_llama()
    oracle.assert_matches(model, PROMPTS, rollout.generate(model, PROMPTS, **OPTIONS))
    assert len(tuned_calls) == 2 * 8  # layers, and steps with three rows


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"lora_bias": True}])
def test_other_adapters_keep_their_own_forward(settings, tuned_calls):
    base = tiny.hf("llama", attention_bias=True, mlp_bias=True)
    model = tiny.with_peft_lora(base, **settings)
    oracle.assert_matches(model, PROMPTS, rollout.generate(model, PROMPTS, **OPTIONS))
    assert not tuned_calls


def test_an_adapter_that_is_off_or_merged_is_not_added(tuned_calls):
    model = MODELS["peft lora"]()
    with model.disable_adapter():
        oracle.assert_matches(model, PROMPTS, rollout.generate(model, PROMPTS, **OPTIONS))
    model.merge_adapter()
    oracle.assert_matches(model, PROMPTS, rollout.generate(model, PROMPTS, **OPTIONS))
    assert len(tuned_calls) == 2 * 2 * 20


def test_a_hook_inside_a_layer_keeps_that_layer_its_own(model, tuned_calls):
    layers = getattr(model, "model", model).layers
    layers[0].mlp.register_forward_hook(lambda _, __, out: out * 2)
    oracle.assert_matches(model, PROMPTS, rollout.generate(model, PROMPTS, **OPTIONS))
    assert len(tuned_calls) == 20 + 2  # the other layer's, in the steps and in probing the hook


def test_a_hook_on_a_tuned_layer_runs_and_may_keep_what_it_sees(model, tuned_calls):
    kept = []

    def steer(_, __, out):
        kept.append((out, out.clone()))
        return out + 0.5

    getattr(model, "model", model).layers[0].register_forward_hook(steer)
    oracle.assert_matches(model, PROMPTS, rollout.generate(model, PROMPTS, **OPTIONS))
    assert len(tuned_calls) >= 2 * 20
    assert all(torch.equal(*pair) for pair in kept)


@pytest.mark.parametrize("kinds", [("RMSNorm",), ("MLP", "FeedForward"), ("SiLU", "Activation")])
def test_a_hook_on_all_modules_runs(model, kinds):
    def hook(module, _, out):
        return 1.5 * out if type(module).__name__.endswith(kinds) else None

    with torch.nn.modules.module.register_module_forward_hook(hook):
        oracle.assert_matches(model, PROMPTS, out := rollout.generate(model, PROMPTS, **OPTIONS))
        torch.testing.assert_close(rollout.score(model, out), out.logprobs, atol=2e-4, rtol=0)
    assert oracle.worst_error(model, PROMPTS, out) > 0.05


def test_a_norm_whose_weight_broadcasts_keeps_its_own_forward(llama):
    llama.model.layers[0].input_layernorm.weight = torch.nn.Parameter(torch.tensor([1.3]))
    oracle.assert_matches(llama, PROMPTS, rollout.generate(llama, PROMPTS, **OPTIONS))
