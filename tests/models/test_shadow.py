"""Models as trainers hold them."""

import copy
from types import MethodType

import pytest
import torch
from torch import nn

import rollout
from tests import oracle, tiny
from tests.models.wrapping import checkpointed, compiled, compiled_layers, layers, never_compile

PROMPTS = tiny.prompts(13, 2, 7)


def compiled_in_place(model):
    for module in (model, *layers(model)):
        module.compile(backend=never_compile)
    return model


def compiled_forward(model):
    model.forward = torch.compile(model.forward, backend=never_compile)
    return model


def accelerate_hooks(model):
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.attach_align_device_hook(model, execution_device="cpu")
    return model


@pytest.mark.parametrize(
    "hold",
    [
        compiled,
        compiled_in_place,
        compiled_layers,
        compiled_forward,
        checkpointed,
        accelerate_hooks,
    ],
)
def test_a_wrapped_model_gives_the_plain_models_result(library, layout, hold):
    held = hold(tiny.wide_llama(library))
    out = rollout.generate(held, PROMPTS, max_new_tokens=18, n=2, layout=layout)
    oracle.assert_matches(tiny.wide_llama(library), PROMPTS, out)
    torch.testing.assert_close(rollout.score(held, out), out.logprobs, atol=2e-4, rtol=0)


def test_accelerates_mixed_precision_applies(library):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    try:
        held = accelerator.prepare(tiny.llama(library))
        out = rollout.generate(held, PROMPTS, max_new_tokens=8)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert 1e-3 < oracle.worst_error(tiny.llama(library), PROMPTS, out) < 0.2


def test_hooks_on_any_module_still_run(library):
    model = copy.deepcopy(tiny.wide_llama(library))  # torchtune's models share one SiLU module
    for index, module in enumerate(model.modules()):
        if isinstance(module, nn.Linear) and index % 2:
            module.register_forward_hook(lambda _, inputs, output: 1.1 * output)
        elif "Norm" in type(module).__name__ or "SiLU" in type(module).__name__:
            module.register_forward_pre_hook(lambda _, inputs: inputs[0] + 0.1)
    out = rollout.generate(model, PROMPTS, max_new_tokens=18, n=2)
    oracle.assert_matches(model, PROMPTS, out)
    assert oracle.worst_error(tiny.wide_llama(library), PROMPTS, out) > 0.05


def test_a_subclass_of_linear_keeps_its_own_forward():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = tiny.wide_llama()
    model.model.layers[0].mlp.up_proj.__class__ = Doubled
    oracle.assert_matches(model, PROMPTS, rollout.generate(model, PROMPTS, max_new_tokens=18, n=2))


def test_a_module_that_mixes_tokens_is_refused(model):
    class Smear(nn.Module):
        def forward(self, x):
            return x.cumsum(1)

    layers(model)[0].mlp = Smear()
    with pytest.raises(ValueError, match="Smear"):
        rollout.Engine(model)


def test_a_forward_that_is_tied_to_the_users_module_is_refused(model):
    layer = layers(model)[0]
    original = layer.forward
    layer.forward = lambda *args, **kwargs: original(*args, **kwargs)
    with pytest.raises(ValueError, match=f"forward of {type(layer).__name__} has been replaced"):
        rollout.Engine(model)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(2, 2), "Linear is not supported"),
        (lambda: "gpt2", "must be a torch.nn.Module"),
        (lambda: tiny.llama().to("meta"), "meta"),
    ],
)
def test_what_is_not_a_loaded_language_model_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rollout.Engine(make())


def smear(module, inputs, output):
    return output + output.roll(1, 1)


def steer_the_last_token(module, inputs, output):
    output[:, -1] += 1


@pytest.mark.parametrize("hook", [smear, steer_the_last_token])
def test_a_hook_that_does_not_treat_tokens_alike_is_refused(model, hook):
    out = rollout.generate(model, PROMPTS, max_new_tokens=2)
    layers(model)[0].mlp.register_forward_hook(hook)
    with pytest.raises(ValueError, match=hook.__name__):
        rollout.generate(model, PROMPTS, max_new_tokens=2)
    with pytest.raises(ValueError, match=hook.__name__), torch.inference_mode():
        rollout.score(model, out)


def test_a_hook_that_only_looks_sees_the_real_tokens_alone(model):
    seen = []
    layers(model)[0].mlp.register_forward_hook(lambda _, x, y: seen.append(y.shape[1]))
    rollout.generate(model, PROMPTS, max_new_tokens=2, layout="packed")
    assert seen == [22, 3]


def test_a_bound_method_runs_on_the_shadow_unless_it_holds_the_users_module(llama):
    mlp = llama.model.layers[0].mlp
    original = mlp.forward
    mlp.forward = MethodType(lambda self, x: 2 * type(self).forward(self, x), mlp)
    oracle.assert_matches(llama, PROMPTS, rollout.generate(llama, PROMPTS, max_new_tokens=4))
    mlp.forward = MethodType(lambda self, x: original(x), mlp)
    with pytest.raises(ValueError, match="has been replaced"):
        rollout.Engine(llama)


def test_what_is_attached_to_a_wrapper_is_never_dropped():
    held = compiled(tiny.llama())
    with held.register_forward_hook(lambda *_: None), pytest.raises(ValueError, match="wrapper"):
        rollout.Engine(held)
    held.forward = torch.autocast("cpu")(held.forward)
    with pytest.raises(ValueError, match="wrapper"):
        rollout.Engine(held)

    model = checkpointed(tiny.llama("torchtune")).eval()
    model.layers[0].register_forward_hook(lambda _, x, y: 2 * y)
    out = rollout.generate(model, PROMPTS, max_new_tokens=4)
    oracle.assert_matches(model, PROMPTS, out)
    rollout.score(model, out).sum().backward()


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantisation_is_refused(model):
    with pytest.raises(ValueError, match=r"torch\.ao"):
        rollout.Engine(torch.ao.quantization.quantize_dynamic(model, {nn.Linear}))


def test_the_head_never_gets_an_empty_input():
    def require_tokens(module, inputs):
        assert inputs[0].numel()

    model, prompts = tiny.llama(context=700), tiny.prompts(600)
    model.lm_head.register_forward_pre_hook(require_tokens)
    out = rollout.generate(model, prompts, max_new_tokens=3)
    oracle.assert_matches(model, prompts, out)
    torch.testing.assert_close(rollout.score(model, out), out.logprobs, atol=2e-4, rtol=0)


def test_fp64_weights(llama, layout):
    out = rollout.generate(llama.double(), PROMPTS, max_new_tokens=4, layout=layout)
    oracle.assert_matches(llama, PROMPTS, out)
