"""``keep_routing``, and scores with the experts that were kept."""

import copy
from dataclasses import replace

import pytest
import torch

import rollout
from rollout.errors import InputError
from rollout.scoring.score import replayed_scores
from tests import marks, oracle, plain_replay, tiny
from tests.engine.replies import OFTEN, reply_of
from tests.models.every_type import build

PROMPTS = [[5, 6, 7, 8, 9, 1], [5, 6, 7, 8, 2], [3]]
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}


def listed(model_type, **settings):
    return tiny.hf(model_type, **tiny.SETTINGS[model_type] | settings)


def checkpointed(model):
    model.train().activation_checkpointing_enable()
    return model


MODELS = {
    "qwen3_moe": lambda: listed("qwen3_moe"),
    "mixtral, checkpointed": lambda: checkpointed(listed("mixtral")),
    "gpt_oss with LoRA": lambda: tiny.with_peft_lora(
        listed("gpt_oss"), target_parameters=["experts.down_proj", "router.weight"]
    ),
    "deepseek_v3": lambda: listed("deepseek_v3", **GROUPS),
    "deepseek_v2": lambda: build("deepseek_v2", topk_method="group_limited_greedy", **GROUPS),
    "qwen3_next": lambda: build("qwen3_next"),
    "qwen3_5_moe_text": lambda: build("qwen3_5_moe_text"),
    "qwen2_moe": lambda: build("qwen2_moe"),
}


def generate(model, **options):
    options = {"max_new_tokens": [7, 3, 5], "n": 2, "seed": 0, "keep_routing": True} | options
    return rollout.generate(model, PROMPTS, **options)


@torch.no_grad()
def disturb_routers(model):
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.weight += 0.3 * torch.randn_like(module.weight)
    return model


def rows_of(out):
    return [row[mask].tolist() for row, mask in zip(out.tokens, out.attention_mask, strict=True)]


@torch.no_grad()
def assert_kept_what_the_model_chooses(model, out):
    for ids, routing in zip(rows_of(out), out.routing, strict=True):
        with plain_replay.routers(model) as chosen:
            oracle.logits(model, ids[:-1])
        assert chosen
        for layer, experts in chosen.items():
            assert torch.equal(routing[:, layer].long().sort().values, experts.sort().values)


def forced_logprobs(model, out):
    """The model's own, with a backward pass each, and where it would have chosen otherwise."""
    logprobs, differs = [], []
    for ids, completion, routing in zip(rows_of(out), out.completions, out.routing, strict=True):
        with plain_replay.routers(model, routing.unbind(1)) as chosen:
            logprobs.append(oracle.logprobs(model, ids[: -len(completion)], completion))
            by_layer = [x.sort().values != routing[:, i].sort().values for i, x in chosen.items()]
            logprobs[-1].sum().backward()
        differs.append(torch.cat(by_layer, 1).any(1)[-len(completion) :])
    return torch.cat(logprobs), torch.cat(differs)


@pytest.mark.parametrize("name", [*[*MODELS][:6], *map(marks.slow, [*MODELS][6:])])
def test_a_replay_equals_the_models_own_forward_with_the_kept_experts_forced(name):
    out = generate(model := MODELS[name]())
    assert_kept_what_the_model_chooses(model, out)
    plain = copy.deepcopy(disturb_routers(model))
    scores, (expected, differs) = replayed_scores(model, out), forced_logprobs(plain, out)
    assert torch.equal(rollout.score(model, out, replay=True), scores.logprobs)
    torch.testing.assert_close(scores.logprobs[out.response_mask], expected, atol=2e-4, rtol=0)
    assert torch.equal(scores.rerouted[out.response_mask].bool(), differs)
    assert (rollout.score(model, out) - scores.logprobs).abs().max() > 0.01
    scores.logprobs.sum().backward()
    oracle.assert_same_gradients(model, plain, tolerance=1e-4)
    routers = [x for key, x in model.named_parameters() if "gate." in key or "router." in key]
    assert all(x.grad.any() for x in routers if x.requires_grad)


@pytest.mark.parametrize(
    "mode",
    [
        {"layout": "padded"},
        {"layout": "padded", "draft": "lookup", "max_cache_tokens": 40, "guidance_scale": 1.3},
        {"max_cache_tokens": 22},
        {"max_batch_size": 1},
        {"max_batch_size": 3, "ahead": True, "max_cache_tokens": 22},
        {"draft": "nearly", "guidance_scale": 1.3},
    ],
    ids=str,
)
@pytest.mark.parametrize("has_turns", [False, True])
def test_every_token_keeps_its_experts_in_every_mode(
    mode, has_turns, small_pages, small_prefill, request
):
    model, options = (
        listed("qwen3_moe"),
        mode | {"stop_tokens": OFTEN, "max_new_tokens": 12, "n": 3},
    )
    small_prefill(4)
    if options.pop("ahead", False):
        request.getfixturevalue("run_ahead")
    if options.get("draft") == "nearly":
        options["draft"] = tiny.nearly(model)
    out = generate(model, environment=reply_of if has_turns else None, **options)
    assert_kept_what_the_model_chooses(model, out)


def test_a_request_may_ask_for_it_in_a_session_that_has_kept_none():
    model = listed("mixtral")
    with rollout.Engine(model).session() as session:
        first = session.add(PROMPTS, max_new_tokens=6)
        session.step()
        later = session.add(PROMPTS, max_new_tokens=6, keep_routing=True)
        session.step()
        session.step()
        session.abort(later[:1])
        while session.unfinished:
            session.step()
        assert_kept_what_the_model_chooses(model, session.take(later))
        oracle.assert_matches(model, PROMPTS, session.take(first))


def test_rows_of_one_prompt_with_other_routings_do_not_share_it():
    """After a pause, a row has the routing with which its newest tokens were sampled."""
    model = listed("mixtral")
    with rollout.Engine(model).session() as session:
        session.add([PROMPTS[0]] * 2, max_new_tokens=[2, 6], keep_routing=True, seed=0)
        for _ in range(3):
            session.step()
        with session.paused():
            disturb_routers(model)
        while session.unfinished:
            session.step()
        out = session.take()
    assert not torch.equal(out.routing[0][:6], out.routing[1][:6])
    assert_kept_what_the_model_chooses(model, out[1])
    expected, _ = forced_logprobs(model, out)
    replayed = rollout.score(model, out, replay=True)[out.response_mask]
    torch.testing.assert_close(replayed, expected, atol=2e-4, rtol=0)


def test_a_prompt_is_still_computed_once():
    model, sizes = listed("mixtral"), []
    out = generate(model)
    model.model.embed_tokens.register_forward_hook(lambda _, x, __: sizes.append(x[0].numel()))
    for replay in (False, True):
        rollout.score(model, out, replay=replay)
    assert len(set(sizes) - {1}) == 1


def test_it_survives_indexing_joining_and_saving(tmp_path):
    model = listed("mixtral")
    both = rollout.Rollouts.cat([generate(model), generate(model, max_new_tokens=2, seed=1)])
    torch.save(both[[7, 0, 3]].to("cpu"), tmp_path / "out.pt")
    assert_kept_what_the_model_chooses(model, torch.load(tmp_path / "out.pt"))


@pytest.mark.parametrize(
    "other",
    [
        tiny.llama,
        lambda: listed("mixtral", num_hidden_layers=3),
        lambda: listed("mixtral", num_experts_per_tok=1),
        lambda: listed("mixtral", num_experts_per_tok=3),
        lambda: listed("mixtral", num_local_experts=2),
    ],
)
def test_another_models_routing_is_refused(other):
    out = generate(listed("mixtral"))
    with pytest.raises(InputError, match="routing=None"):
        rollout.score(other(), out, replay=True)
    assert rollout.score(other(), replace(out, routing=None), replay=True).any()


@pytest.mark.filterwarnings("ignore:.*general path")
@pytest.mark.parametrize(
    ("model", "engine", "cause"),
    [
        (tiny.llama, {}, "has no experts"),
        (lambda: build("jamba"), {}, "takes the general path"),
        (lambda: listed("mixtral"), {"compile": True}, "is compiled"),
    ],
)
def test_what_cannot_keep_its_routing_says_why(model, engine, cause):
    with pytest.raises(InputError, match=f"keep_routing.*{cause}"):
        generate(model(), **engine)


def test_the_router_keeps_its_gradient_under_autocast():
    out = generate(model := listed("qwen3_moe"))
    with torch.autocast("cpu", torch.bfloat16):
        logprobs = rollout.score(model, out, replay=True)
    logprobs.sum().backward()
    assert all(layer.mlp.gate.weight.grad.any() for layer in model.model.layers)
