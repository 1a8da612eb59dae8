"""The popular families on the fast path, and the general path, each against its own forward."""

import copy
import warnings

import pytest
import torch
from torch import nn
from transformers import AutoModelForSequenceClassification

import rollout
from rollout.models import make_shadow
from tests import oracle, tiny
from tests.models import every_type

FAST = (
    "smollm3", "olmo3", "glm4", "qwen2_moe", "gemma3", "gemma4", "gpt_oss", "deepseek_v3",
    "qwen3_5", "qwen3_next", "lfm2",
)  # fmt: skip
# One for each way of using a model's own cache.
GENERAL = {"bloom": "general", "mamba": "general, equal lengths", "rwkv": "general, no cache"}
SHARED = tiny.prompts(9, seed=1)[0]
PROMPTS = [*tiny.prompts(21, 1, 2), SHARED, [*SHARED, 3, 4], SHARED]

pytestmark = pytest.mark.filterwarnings("ignore:.*takes the general path")


def is_general(model):
    return make_shadow(model).general_reason is not None


@pytest.mark.parametrize("model_type", [*FAST, *GENERAL])
def test_ragged_groups_match_under_a_small_budget_and_so_do_gradients(
    model_type, small_pages, small_prefill
):
    model = every_type.build(model_type)
    assert is_general(model) == (model_type in GENERAL)
    small_prefill(8)
    limits = [9, 14, 14, 7, 3, 8]
    out = rollout.generate(model, PROMPTS, max_new_tokens=limits, n=2, max_cache_tokens=64)
    oracle.assert_matches(model, PROMPTS, out)
    assert out.stats.reused > 0

    expected, rows = copy.deepcopy(model), [0, 2, 6, 7, 8]
    logprobs = rollout.score(model, out[rows])
    torch.testing.assert_close(logprobs, out.logprobs[rows], atol=oracle.TOLERANCE, rtol=0)
    logprobs.sum().backward()
    for row in rows:
        oracle.logprobs(expected, PROMPTS[row // 2], out.completions[row]).sum().backward()
    oracle.assert_same_gradients(model, expected, tolerance=2e-4)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", *GENERAL])
def test_guidance_turns_and_pauses_match(model_type, small_pages):
    model, prompts = every_type.build(model_type), PROMPTS[2:5]
    options = {"max_new_tokens": 12, "n": 2, "seed": 0, "stop_tokens": range(25)}
    options |= {"guidance_scale": 1.5, "environment": lambda turn: [7, 8][: turn.number + 1]}
    with rollout.Engine(model, max_cache_tokens=120).session() as session:
        ids = session.add(prompts, **options)
        for _ in range(4):
            session.step()
        with session.paused():
            pass
        while session.unfinished:
            session.step()
        out = session.take(ids)
    oracle.assert_matches(model, prompts, out)
    assert out.stats.recomputed > 0
    assert (out.response_mask.sum(1) < out.lengths).any()
    assert out.completions == rollout.generate(model, prompts, **options).completions


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [
        *GENERAL.items(),
        ("git", "general, equal lengths"),  # it misreads the mask of a padded cache
        ("llama4_text", "general, equal lengths"),
        ("roberta", "general, no cache"),  # its positions skip the pad id, but not in its cache
        ("zamba2", "general, no cache"),  # its cache is wrong only where a time step is small
        ("mamba2", "fast"),
        ("phimoe", "fast"),
        ("xlnet", "refused"),
    ],
)
def test_a_part_of_the_walk_over_every_type(model_type, kind):
    assert every_type.walk_one(model_type, width=192).kind == kind


@pytest.mark.slow
def test_a_wide_hybrid_model_matches_in_bf16():
    oracle.assert_half_precision_holds(
        every_type.build("qwen3_5_text", 192), torch.bfloat16, "auto"
    )


def test_admitting_a_guided_row_does_not_evict_its_shared_negative_prompt():
    model, prompts = every_type.build("qwen3_5_text"), tiny.prompts(12, 12, 12, 12)
    (negative,) = tiny.prompts(20, seed=5)
    options = {"guidance_scale": 1.5, "negative_prompts": [negative] * 4, "max_batch_size": 1}
    out = rollout.generate(model, prompts, max_new_tokens=4, **options)
    for row, completion in enumerate(out.completions):
        own, other = (oracle.distributions(model, x, completion) for x in (prompts[row], negative))
        expected = (other + 1.5 * (own - other)).log_softmax(-1)[range(4), completion]
        torch.testing.assert_close(out.sampling_logprobs[row], expected, atol=4e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["bloom", "qwen3_next"])
def test_values_match(model_type):
    config = every_type.build(model_type, num_labels=1).config
    model = tiny.randomize(AutoModelForSequenceClassification.from_config(config))
    out = rollout.generate(tiny.llama(), PROMPTS[:3], max_new_tokens=[2, 3, 1])
    for row, values in enumerate(rollout.values(model, out)):
        ids = PROMPTS[row] + out.completions[row]
        for place in range(len(out.completions[row])):
            model.config.pad_token_id = None  # or it would look for the last token by that
            expected = oracle.final_value(model, ids[: len(PROMPTS[row]) + place])
            torch.testing.assert_close(values[place], expected, atol=oracle.TOLERANCE, rtol=0)


def test_a_window_that_only_the_mask_has_is_found_though_the_check_is_shorter():
    model = every_type.build("qwen2_moe", sliding_window=40)
    assert not is_general(model)
    prompts = tiny.prompts(70, 35)
    oracle.assert_matches(model, prompts, rollout.generate(model, prompts, max_new_tokens=9))


def test_chunked_attention_fails_the_check_though_a_chunk_is_longer_than_the_check():
    model = every_type.build("llama4_text", attention_chunk_size=40, attn_temperature_tuning=False)
    prompts = tiny.prompts(70, 35)
    with pytest.warns(UserWarning, match="neither causal nor a sliding window"):
        out = rollout.generate(model, prompts, max_new_tokens=9)
    oracle.assert_matches(model, prompts, out)


class ShiftedMLP(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp

    def forward(self, hidden):
        return self.mlp(hidden + 0.1 * nn.functional.pad(hidden, (0, 0, 1, -1)))


def test_a_layer_that_mixes_tokens_elsewhere_fails_the_check_and_says_so_once():
    model = every_type.build("smollm3")
    model.model.layers[2].mlp = ShiftedMLP(model.model.layers[2].mlp)
    with pytest.warns(UserWarning, match="slower, because its tokens meet"):
        out = rollout.generate(model, PROMPTS, max_new_tokens=5)
    oracle.assert_matches(model, PROMPTS, out)
    with warnings.catch_warnings(action="error"):
        rollout.score(model, out)


@pytest.mark.parametrize("model_type", ["lfm2", "bloom"])
@pytest.mark.parametrize(
    "option", [{"draft": "lookup"}, {"compile": True}, {"layout": "padded"}], ids=str
)
def test_a_mode_that_needs_plain_keys_and_values_is_refused_by_name(model_type, option):
    with pytest.raises(
        ValueError, match=rf"^{next(iter(option))} .*(recurrent state|general path)"
    ):
        rollout.Engine(every_type.build(model_type), **option)


@pytest.mark.filterwarnings("ignore:.*general path")
def test_rwkv_does_not_rescale_the_users_weights():
    model = tiny.hf("rwkv", num_hidden_layers=3, attention_hidden_size=32, rescale_every=1)
    before, prompts = copy.deepcopy(model), tiny.prompts(3, 6)
    for _ in range(2):
        out = rollout.generate(model, prompts, max_new_tokens=4)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
    oracle.assert_matches(before.train(), prompts, out)


class InFloat64(torch.overrides.TorchFunctionMode):
    """Where a model casts to fp32 for precision, it gets fp64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def wider(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(wider, args), **{k: wider(v) for k, v in (kwargs or {}).items()})


@torch.no_grad()
@pytest.mark.slow
def test_a_model_that_magnifies_rounding_is_as_close_to_fp64_as_its_own_forward():
    ours, its_own = [], []
    for seed in range(4):
        model = tiny.randomize(tiny.with_peft_lora(every_type.build("qwen3_5_text")), seed)
        exact, prompts = copy.deepcopy(model).double(), tiny.prompts(30, 3, 11, seed=seed)
        out = rollout.generate(model, prompts, max_new_tokens=16, seed=seed)
        for prompt, ids, logprobs in zip(prompts, out.completions, out.logprobs, strict=True):
            with InFloat64():
                truth = oracle.logprobs(exact, prompt, ids)
            ours.append(logprobs[: len(ids)] - truth)
            its_own.append(oracle.logprobs(model, prompt, ids) - truth)
    assert truth.dtype == torch.float64
    assert torch.cat(ours).abs().mean() < torch.cat(its_own).abs().mean()
