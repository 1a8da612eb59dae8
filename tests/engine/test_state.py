"""Live weights, a model left as found, and bounded memory."""

import gc
import subprocess
import sys

import pytest
import torch

import rollout
from tests import oracle, tiny
from tests.engine.weights import Allocations, load_new_parameters


def fused_step(model):
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    torch.optim.AdamW(model.parameters(), lr=0.02, fused=True).step()


def write_through_data(model):
    for weight in model.parameters():
        weight.data.mul_(1.2)


def replace_data(model):
    for weight in model.parameters():
        weight.data = weight.data * 1.2


def load_in_place(model):
    model.load_state_dict({name: 1.2 * x for name, x in model.state_dict().items()})


@pytest.mark.parametrize(
    "update", [fused_step, write_through_data, replace_data, load_in_place, load_new_parameters]
)
def test_an_engine_sees_the_weights_as_they_are_now(library, update):
    model, prompts = tiny.wide_llama(library), tiny.prompts(12, 5, 20)
    engine = rollout.Engine(model)
    before = engine.generate(prompts, max_new_tokens=20, n=2, seed=0)
    update(model)
    assert oracle.worst_error(model, prompts, before) > 0.05
    oracle.assert_matches(model, prompts, engine.generate(prompts, max_new_tokens=20, n=2, seed=0))


def snapshot(model):
    """Each attribute of each module, each tensor's value and gradient, and the config."""

    def identity(value):
        return {k: id(v) for k, v in value.items()} if isinstance(value, dict) else id(value)

    modules = {
        name: (type(module), {key: identity(value) for key, value in vars(module).items()})
        for name, module in model.named_modules()
    }
    tensors = {
        name: (x.data_ptr(), x.tolist(), x.requires_grad, x.grad is not None and x.grad.tolist())
        for name, x in [*model.named_parameters(), *model.named_buffers()]
    }
    return modules, tensors, dict(vars(model.config)) if hasattr(model, "config") else None


@pytest.mark.parametrize("failure", [None, RuntimeError, KeyboardInterrupt])
def test_the_model_is_left_as_found(library, layout, failure):
    model = tiny.wide_llama(library).train()
    oracle.logits(model, [1, 2, 3]).sum().backward()
    before, expected = snapshot(model), oracle.logits(model, [4, 5, 6])

    def fail(rows, logits):
        if failure and len(rows[0].completion) == 3:
            raise failure
        return logits

    options = {"max_new_tokens": 20, "n": 4, "layout": layout, "logits_processors": [fail]}
    if failure:
        with pytest.raises(failure):
            rollout.generate(model, tiny.prompts(5, 9), **options)
    else:
        rollout.score(model, rollout.generate(model, tiny.prompts(5, 9), **options))
    assert snapshot(model) == before
    assert torch.is_grad_enabled()
    assert torch.equal(oracle.logits(model, [4, 5, 6]), expected)


def test_dropout_is_off_in_train_mode(library, layout):
    model, prompts = tiny.llama(library, dropout=0.5).train(), tiny.prompts(9, 4)
    assert not torch.equal(oracle.logits(model, prompts[0]), oracle.logits(model, prompts[0]))
    out = rollout.generate(model, prompts, max_new_tokens=8, layout=layout)
    torch.testing.assert_close(rollout.score(model, out), out.logprobs, atol=2e-4, rtol=0)
    oracle.assert_matches(model.eval(), prompts, out)


@pytest.mark.parametrize("fails", [False, True])
def test_the_cache_and_weight_copies_go_when_the_call_ends(library, layout, fails):
    model = tiny.wide_llama(library)
    engine, during = rollout.Engine(model, layout=layout), []

    def look(rows, logits):
        during.append(allocations.alive)
        if fails:
            raise RuntimeError
        return logits

    gc.disable()  # a trainer cannot wait for the collector
    try:
        with Allocations(model) as allocations:
            try:
                kept = engine.generate(
                    tiny.prompts(60, 70), max_new_tokens=20, n=2, logits_processors=[look]
                )
            except RuntimeError as error:
                kept = error  # with its traceback
        assert isinstance(kept, RuntimeError) == fails
        assert allocations.alive < during[0] / 10
    finally:
        gc.enable()


def test_the_largest_tensor_does_not_grow_with_the_prompts(layout):
    model, largest = tiny.llama(vocab=2000, width=16), []
    for count in (4, 24):
        with Allocations(model) as allocations:
            rollout.generate(
                model,
                tiny.prompts(*[100] * count),
                max_new_tokens=3,
                layout=layout,
                max_batch_size=4,
            )
        largest.append(allocations.largest)
    assert largest[0] == largest[1] < 4 * 100 * 100  # neither [b, s, s] nor [b, s, v]


def test_scoring_never_holds_the_logits_of_every_position(library, monkeypatch):
    monkeypatch.setattr("rollout.scoring.head.LOGITS_PER_CHUNK", 8 * 20_000)
    model = tiny.llama(library, vocab=20_000)
    out = rollout.generate(model, tiny.prompts(20, 30), max_new_tokens=50, n=2)
    with Allocations(model) as allocations:
        logprobs = rollout.score(model, out, return_entropy=True)[0]
        kept_for_backward = allocations.alive
        logprobs.sum().backward()
    all_logits = 4 * 50 * 20_000
    assert allocations.largest < all_logits / 5
    assert kept_for_backward < all_logits / 2


def test_importing_rollout_imports_no_model_library():
    code = "import sys, rollout; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, check=True, text=True
    )
    packages = {name.partition(".")[0] for name in loaded.stdout.split()}
    assert "rollout" in packages
    assert not packages & {"transformers", "torchtune", "datasets", "omegaconf", "wandb", "numba"}
    assert not {"triton", "torch._dynamo"} & set(loaded.stdout.split())


@pytest.mark.parametrize(
    ("model_type", "settings"), [("mistral", {"sliding_window": 700}), ("gemma2", {})]
)
def test_scoring_keeps_no_square_tensor_for_windows_and_soft_caps(model_type, settings):
    model = tiny.hf(model_type, max_position_embeddings=2048, **settings)
    prompts, saved = tiny.prompts(1500), []
    out = rollout.generate(model, prompts, max_new_tokens=3)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.numel()) or x, lambda x: x
    ):
        logprobs = rollout.score(model, out)
    assert max(saved) <= 1503 * 64  # the MLP's activations
    expected = oracle.logprobs(model, prompts[0], out.completions[0])
    torch.testing.assert_close(logprobs[0], expected, atol=2e-4, rtol=0)
    weight = model.get_input_embeddings().weight
    ours, theirs = (torch.autograd.grad(x.sum(), weight) for x in (logprobs, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
