"""``compile=True``, and what a CUDA graph needs of its step. Each check has a faulty control."""

import shutil
from functools import partial
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import rollout
from rollout.cache.padded import PaddedStep
from rollout.engine import compiled
from rollout.models.transformers.listed import MODEL_TYPES
from tests import oracle, tiny
from tests.engine.cases import assert_guided
from tests.gpu.replaying import use_recorder
from tests.models.wrapping import checkpointed, layers
from tests.tiny import SETTINGS, nearly

pytestmark = pytest.mark.slow

PROMPTS = tiny.prompts(9, 2, 5, 3, 12)
SHRINKING = {"max_new_tokens": [4, 14, 7, 2, 10], "seed": 0}


@pytest.fixture
def graphs(monkeypatch):
    """What torch's tracer makes of the step. They run as traced, with no code generation."""
    found = []

    def backend(graph, inputs):
        found.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    compiled._compiled.cache_clear()
    yield found
    compiled._compiled.cache_clear()


@pytest.fixture
def recorded(monkeypatch):
    """Run the step without the compiler, and give each one that would be recorded to a check."""

    def use(record):
        monkeypatch.setattr(compiled, "_compiled", lambda: compiled.decode)
        monkeypatch.setattr("rollout.kernels.cuda.graphs.cuda", SimpleNamespace(is_gpu=bool))
        use_recorder(monkeypatch, record)

    return use


def assert_right(model, **options):
    out = rollout.generate(model, PROMPTS, compile=True, **SHRINKING | options)
    oracle.assert_matches(model, PROMPTS, out)
    return out


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_generated_code_matches_the_oracle_and_sees_new_weights():
    model = tiny.llama()
    engine = rollout.Engine(model, compile=True)
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            oracle.assert_matches(model, PROMPTS, engine.generate(PROMPTS, **SHRINKING))
        tiny.randomize(model, seed=3)


# Tracing takes seconds for each, so the usual run has one of each kind of layer.
_USUAL_TYPES = ("deepseek_v3", "gemma2", "gpt2", "gpt_oss", "qwen3")


@pytest.mark.parametrize(
    "model_type",
    [
        x if x in _USUAL_TYPES else pytest.param(x, marks=pytest.mark.every_model)
        for x in MODEL_TYPES
    ],
)
def test_every_transformers_type_is_one_graph(model_type, graphs):
    assert_right(tiny.hf(model_type, attention="eager", **SETTINGS.get(model_type, {})))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("family", "lora"), [("llama3_2", True), ("gemma2", False), ("phi3", False)]
)
def test_torchtunes_models_are_one_graph(family, lora, graphs):
    assert_right(checkpointed(tiny.tune(family, lora=lora)).eval())
    assert len(graphs) == 1


def test_twenty_lengths_and_batch_sizes_compile_one_graph_and_drafts_a_second(model, graphs):
    for draft, expected in ((None, 1), (nearly(model), 2)):
        for length in range(1, 21):
            prompts = tiny.prompts(*range(3 * length, 3 * length + length % 7 + 1))
            out = rollout.generate(model, prompts, max_new_tokens=7, compile=True, draft=draft)
            oracle.assert_matches(model, prompts, out)
        assert len(graphs) == expected


def test_adapters_and_hooks_stay_live(graphs):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny.llama(), config)
    adapted = assert_right(model)
    with model.disable_adapter():
        assert assert_right(model).completions != adapted.completions
    assert_right(model)
    assert len(graphs) == 2
    with layers(model.get_base_model())[0].mlp.register_forward_hook(lambda *x: 2 * x[2]):
        assert assert_right(model).completions != adapted.completions
    assert_right(model)


def test_other_changes_to_a_model_are_seen_too(llama, graphs):
    assert_right(llama)
    first, second = layers(llama)
    first.self_attn.scaling *= 3
    assert_right(llama)
    second.mlp.forward = MethodType(lambda self, x: self.down_proj(self.up_proj(x)), second.mlp)
    assert_right(llama)
    llama.model.rotary_emb.inv_freq.mul_(2)
    llama.lm_head.weight = torch.nn.Parameter(-llama.lm_head.weight)
    assert_right(llama)
    assert len(graphs) == 3


def test_it_works_with_guidance_and_drafts_together(llama, graphs):
    options = {"guidance_scale": 1.2, "temperature": 0.8}
    out = assert_right(llama, draft=nearly(llama), n=2, **options)
    assert_guided(llama, PROMPTS, out, options)
    assert 0 < out.stats.accepted < out.stats.drafted


def test_the_callers_kernel_choice_is_in_force_in_the_step(llama, graphs):
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH):
        with sdpa_kernel(backend):
            assert_right(llama)
    assert len(graphs) == 2
    assert ["MATH" in graph.code for graph in graphs] == [False, True]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), pytest.raises(ValueError, match="sdpa_kernel"):
        rollout.Engine(llama, compile=True)


def test_what_cannot_be_one_graph_is_refused_by_name(llama, graphs):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    with pytest.raises(ValueError, match=r"compile=True: .* dynamic rotary"):
        rollout.Engine(tiny.hf("llama", rope_parameters=rope), compile=True)
    llama.model.norm.register_forward_hook(lambda *x: x[2] if x[2].abs().sum() > 0 else None)
    with pytest.raises(ValueError, match=r"compile=True: .* does not compile as one graph"):
        assert_right(llama)


def test_each_bucket_is_recorded_once_a_call_and_warming_up_disturbs_nothing(llama, recorded):
    sizes = []

    def warm_up(run):
        sizes.append([len(run()) for _ in range(3)][-1])
        return run

    recorded(warm_up)
    state, expected = torch.get_rng_state(), rollout.generate(llama, PROMPTS, **SHRINKING)
    for _ in range(2):
        assert assert_right(llama).completions == expected.completions
    assert sizes == [4, 2] * 2  # only one step has five rows
    assert torch.equal(torch.get_rng_state(), state)


FAULTS = {
    "item": lambda x: x + 0 * x.sum().item(),
    "branch": lambda x: x if x.abs().sum() > 0 else -x,
    "shape": lambda x: x + 0 * x[x > 0].sum(),
    "cpu": lambda x: x.cpu().to(x.device),
}
MODELS = {
    "llama": tiny.llama,
    "torchtune": lambda: tiny.llama("torchtune"),
    "gpt2": lambda: tiny.hf("gpt2"),
    "gemma2": lambda: tiny.hf("gemma2", attention="eager", **SETTINGS["gemma2"]),
    "mixtral": lambda: tiny.hf("mixtral", **SETTINGS["mixtral"]),
}


def spoil(monkeypatch, fault):
    attend = PaddedStep.attend
    monkeypatch.setattr(PaddedStep, "attend", lambda *args: fault(attend(*args)))


def run_on_meta(model, c):
    """A meta tensor has no values, so nothing can wait for one or take its shape from one."""
    shadow = rollout.models.make_shadow(model)
    shadow.prepare_to_compile()
    for module in shadow.root.modules():
        for held in (module._parameters, module._buffers):
            held.update({name: x.to("meta") for name, x in held.items() if x is not None})
    kv = getattr(
        getattr(model, "config", None), "num_key_value_heads", 4 if hasattr(model, "config") else 2
    )
    with torch.device("meta"):
        stored = {i: tuple(torch.zeros(2, 3, kv, 16, 8)) for i in range(2)}
        step = PaddedStep(torch.zeros(4, 3, c).long(), torch.ones(3, 16).bool(), stored)
    with torch.no_grad():
        return compiled.decode(shadow, step, [SDPBackend.MATH])


@pytest.mark.parametrize("c", [1, 3])
@pytest.mark.parametrize("name", MODELS)
def test_the_step_has_static_shapes_and_no_host_sync(name, c):
    assert run_on_meta(MODELS[name](), c).shape == (3 * c, tiny.VOCAB)


@pytest.mark.parametrize("fault", FAULTS)
def test_that_check_catches_a_sync(llama, fault, monkeypatch):
    spoil(monkeypatch, FAULTS[fault])
    with pytest.raises((RuntimeError, NotImplementedError), match=r"(?i)meta|data-dependent"):
        run_on_meta(llama, 1)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *((name, None) for name in MODELS),
        ("llama", lambda x: x * torch.tensor([1.0])),
        ("llama", lambda x: x[list(range(len(x)))]),
    ],
)
def test_the_step_copies_nothing_from_the_host(name, fault, recorded, monkeypatch):
    operations = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operations.add(function)
            return function(*args, **kwargs or {})

    def watched(run):
        with Watch():
            run()
        return run

    recorded(watched)
    spoil(monkeypatch, fault or (lambda x: x))
    assert_right(model := MODELS[name](), draft=nearly(model))
    assert (torch.ops.aten.lift_fresh.default in operations) == (fault is not None)


@pytest.mark.parametrize("name", MODELS)
def test_a_recording_follows_its_buffers_and_freezes_no_python_value(name, recorded):
    recorded(lambda run: make_fx(lambda: run())())
    model = MODELS[name]()
    assert_right(model)
    assert_right(model, draft=nearly(model))


def test_that_check_catches_a_frozen_value(llama, recorded, monkeypatch):
    decode = compiled.decode

    def frozen(model, step, backends):
        with torch.utils._python_dispatch._disable_current_modes():
            positions = step.inputs[1].tolist()
        inputs = torch.stack([step.inputs[0], torch.tensor(positions), *step.inputs[2:]])
        return decode(model, PaddedStep(inputs, step.mask, step.layers), backends)

    monkeypatch.setattr(compiled, "decode", frozen)
    recorded(lambda run: run)
    assert_right(llama)
    recorded(lambda run: make_fx(lambda: run())())
    with pytest.raises(AssertionError, match="not close"):
        assert_right(llama)
