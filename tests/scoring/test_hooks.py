"""A user's backward hooks run in ``score`` as they do in the model's own backward pass."""

import copy

import pytest
from torch.nn.modules import module as all_modules

import rollout
from tests import oracle, tiny
from tests.models.wrapping import checkpointed, compiled_layers, layers

PROMPTS = tiny.prompts(9, 4)
pytestmark = pytest.mark.filterwarnings("ignore:.*[Bb]ackward hook")


def scale_input_gradients(module, grad_input, grad_output):
    return tuple(None if grad is None else 3 * grad for grad in grad_input)


def scale_output_gradients(module, grad_output):
    return tuple(None if grad is None else 3 * grad for grad in grad_output)


def hook_after(module):
    module.register_full_backward_hook(scale_input_gradients)


def hook_before(module):
    module.register_full_backward_pre_hook(scale_output_gradients)


def own_backward(model, out):
    rows = zip(PROMPTS, out.completions, strict=True)
    sum(oracle.logprobs(model, *row).sum() for row in rows).backward()


def assert_gradients_are_the_models_own(model, expected):
    out = rollout.generate(model, PROMPTS, max_new_tokens=5)
    rollout.score(model, out).sum().backward()
    own_backward(expected, out)
    oracle.assert_same_gradients(model, expected, tolerance=1e-4)


@pytest.mark.parametrize("add_hook", [hook_after, hook_before])
@pytest.mark.parametrize("kind", ["Linear", "SiLU", "RMSNorm", "MLP FeedForward"])
def test_a_backward_hook_on_any_module_runs(library, kind, add_hook):
    model = copy.deepcopy(tiny.wide_llama(library))  # torchtune's models share one SiLU module
    for module in layers(model)[1].modules():
        if any(name in type(module).__name__ for name in kind.split()):
            add_hook(module)
    assert_gradients_are_the_models_own(model, copy.deepcopy(model))


def test_a_backward_hook_on_a_tied_head_runs():
    def hooked():
        model = tiny.wide_llama("torchtune")
        hook_after(model.output.linear)
        return model

    assert_gradients_are_the_models_own(hooked(), hooked())


@pytest.mark.parametrize("wrap", [checkpointed, compiled_layers])
def test_a_backward_hook_on_a_wrapper_runs(wrap):
    model, plain = wrap(tiny.llama("torchtune")), tiny.llama("torchtune")
    hook_before(model.layers[1])  # the only kind that torch runs on a compile wrapper
    hook_before(plain.layers[1])
    assert_gradients_are_the_models_own(model, plain)


def test_a_backward_hook_on_all_modules_runs(library):
    def hook(module, grad_output):
        is_activation = "SiLU" in type(module).__name__
        return scale_output_gradients(module, grad_output) if is_activation else None

    with all_modules.register_module_full_backward_pre_hook(hook):
        assert_gradients_are_the_models_own(tiny.wide_llama(library), tiny.wide_llama(library))
