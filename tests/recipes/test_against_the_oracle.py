"""Whole runs, with their features mixed, against the plain trainer."""

import copy
import pickle
import random
from collections import Counter
from functools import partial
from itertools import compress, groupby
from types import SimpleNamespace

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file

import rollout
from rollout.algorithms.grpo import GRPO
from rollout.trainer.collector import Collector
from rollout.trainer.learner import Learner
from tests import marks, tiny, tiny_vision
from tests.distributed import launch
from tests.engine.test_images import built
from tests.plain_trainer import PlainTrainer, Sample
from tests.recipes import agents
from tests.server.test_images import asking

pytestmark = pytest.mark.filterwarnings("ignore:Found an incompatible version of torchao")
V = tiny.BYTE_VOCAB
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.3}
ALGORITHMS = ["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce_pp"]


def trained_adapter(config):
    model = get_peft_model(tiny.llama(vocab=V), config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return model


def lora(**settings):
    return LoraConfig(r=2, lora_alpha=3, target_modules=["q_proj", "down_proj"], **settings)


def experts(kind, **settings):
    return tiny.hf(kind, vocab_size=V, **tiny.SETTINGS[kind], **settings)


POLICIES = {
    "whole": lambda: tiny.llama(vocab=V),
    "whole torchtune": lambda: tiny.llama("torchtune", vocab=V),
    "new LoRA": lambda: tiny.llama(vocab=V),
    "new torchtune LoRA": lambda: tiny.llama("torchtune", vocab=V),
    "new LoRA on experts": lambda: experts("gpt_oss"),
    "trained LoRA": lambda: trained_adapter(lora()),
    "trained DoRA": lambda: trained_adapter(lora(use_dora=True)),
    "trained IA3": lambda: trained_adapter(IA3Config()),
    "LoRA and a whole module": lambda: trained_adapter(lora(modules_to_save=["input_layernorm"])),
    "PiSSA": lambda: get_peft_model(tiny.llama(vocab=V), lora(init_lora_weights="pissa")),
    "trained torchtune LoRA": lambda: tiny.tune("llama3_2", lora=True, vocab_size=V),
    "balanced experts": lambda: experts("mixtral", **BALANCED),
    "new LoRA on balanced experts": lambda: experts("qwen3_moe", **BALANCED),
}
PICTURES = [tiny_vision.picture(seed, (16, 12)) for seed in range(3)]
# Each row's images. The first two have the same ids, and the last picture comes in replies.
SHOWN = [PICTURES[:1], PICTURES[1:2], [], PICTURES[:2]]
OPTIMIZERS = [
    {"_component_": torch.optim.SGD, "lr": 0.03, "momentum": 0.5},
    # With a smaller eps, Adam would turn the rounding of a gradient near 0 into a whole step.
    {"_component_": torch.optim.AdamW, "lr": 2e-3, "eps": 1e-3},
]
PLAIN = {
    **{"recipe": "grpo", "policy": "whole", "algorithm": "grpo", "loss_normalisation": "token"},
    **{"skips": False, "replies": False, "fails": False, "has_value_model": False},
    **{"kl_coeff": 0.0, "penalise_no_eos": False, "mask_truncated_completions": False},
    **{"ppo_epochs": 1, "ppo_batch_size": None, "max_tokens_per_pass": None},
    **{"enable_activation_checkpointing": False, "optimizer": OPTIMIZERS[0]},
    **{"gamma": 1.0, "lmbda": 0.95, "temperature": 1.0, "clip_grad_norm": 100.0, "seed": 0},
    **{"max_generated_tokens": 7, "batch_size": 2, "n": 4},
    **{"sampling_replay": True, "routing_replay": True, "old_logprobs": "sampler"},
    "importance_mask": None,
    "has_agent": None,
    "sees": None,
    "is_mix": None,
    "is_sparse": None,
    "ranks": 1,
    "critic_warmup_steps": 0,
}
CHOICES = {
    "recipe": ["grpo", "grpo", "ppo"],
    "loss_normalisation": ["token", "sequence", "constant"],
    "kl_coeff": [0.0, 0.2, 0.2],
    "ppo_epochs": [1, 2],
    "ppo_batch_size": [None, 3, 5],
    "max_tokens_per_pass": [None, 20],
    "optimizer": OPTIMIZERS,
    "gamma": [1.0, 0.9],
    "temperature": [1.0, 0.7],
    # Most norms are below 10. Where the KL term blows up, the oracle itself would drift from fp64.
    "clip_grad_norm": [10.0, 0.5],
    **{key: [False, True] for key, value in PLAIN.items() if value is False},
    "sampling_replay": [True, True, True, False],
    "routing_replay": [True, True, False],
    "old_logprobs": ["sampler", "trainer"],
    "importance_mask": [None, None, [0.7, 1.5]],
}
CHARACTERS, STOPS = list(range(94)), list(range(100, 160))  # the first are ! to ~
SAMPLING = [
    {},
    {"top_k": 5},
    {"top_p": 0.95},  # most of its sets are too large to be listed
    {"regex": "[!-~]{2,4}"},
    {"min_p": 0.1, "min_generated_tokens": 3},
    {"presence_penalty": 2.0, "top_k": 4},
    {"regex": "[!-~]{2,4}", "top_k": 80},
    {"presence_penalty": -1.0, "min_generated_tokens": 2},
]


def allowed(case, place, in_turn):
    """At this place of the completion, after so many tokens of the turn."""
    if "regex" in case:
        return CHARACTERS * (in_turn < 4) + STOPS * (in_turn >= 2)
    ids = range(V)
    if case["sees"]:
        model, processor = built(case["sees"])
        placeholders = [getattr(model.config, f"{x}_token_id", None) for x in ("image", "video")]
        ids = [x for x in range(len(processor.tokenizer)) if x not in placeholders]
    return [x for x in ids if x not in STOPS or place >= case.get("min_generated_tokens", 0)]


def raw_reward(case, ids):
    if case["is_sparse"]:  # most groups are flat
        return float(sum(ids) % 7 == 0)
    return None if case["skips"] and sum(ids) % 4 == 0 else -1.5 - sum(ids) % 5


def bonus(*, completion_ids):
    return [sum(ids) % 3 for ids in completion_ids]


def with_bonus(samples, dataset_rows):
    for sample in samples:
        if dataset_rows[sample.episode] == "bonus":
            (more,) = bonus(completion_ids=[[sample.ids[i] for i in sample.sampled]])
            sample = sample._replace(reward=(sample.reward or 0.0) + more, part=1)
        yield sample


def reply(turn, fails):
    if fails and turn.tokens[-1] % 4 == 0:
        raise OSError("it cannot read that")
    return [7, 8] if turn.number == 0 else None


def with_pictures(case):
    """The arguments of ``fit`` for a policy that sees."""
    model, processor = built(case["sees"])
    prompt, shown = [{"role": "user", "content": "?"}], [tiny_vision.user(PICTURES[2])]

    def reward(*, completion_ids, response_masks):
        return [
            raw_reward(case, [*compress(*x)])
            for x in zip(completion_ids, response_masks, strict=True)
        ]

    def look(episode, prompt):
        agents.look(episode, prompt, asking(PICTURES[2]))

    return {
        "agent": look if case["has_agent"] else None,
        "policy_model": copy.deepcopy(model),
        "tokenizer": processor,
        "dataset": [{"prompt": prompt, "images": x, "row": i} for i, x in enumerate(SHOWN)],
        "rewards": [reward],
        "environment": (lambda turn: None if turn.number else shown) if case["replies"] else None,
    }


def with_images(case, samples, dataset_rows):
    model, processor = built(case["sees"])
    for sample in samples:
        count = sum(x == model.config.image_token_id for x, _ in groupby(sample.ids))
        images = [*SHOWN[dataset_rows[sample.episode]], PICTURES[2]][:count] if count else []
        inputs = tiny_vision.inputs_of(processor, sample.ids, images)
        written = [x.ids[i] for x in samples if x.episode == sample.episode for i in x.sampled]
        del inputs["input_ids"]
        yield sample._replace(images=inputs, reward=raw_reward(case, written))


def agent(episode, prompt, fails):
    total = agents.talk(episode, prompt, calls=2)
    if fails and total == 0:
        raise OSError("it cannot go on")


def fit(case, tokenizer, folder, **more):
    torch.manual_seed(0)
    not_keys = ["recipe", "policy", "skips", "replies", "fails", "has_value_model", "has_agent"]
    not_keys += ["sees", "is_mix", "is_sparse", "ranks"]
    if case["recipe"] == "ppo":
        not_keys += ["algorithm", "loss_normalisation", "mask_truncated_completions"]
        more["value_model"] = value_model(case) if case["has_value_model"] else None
    else:
        not_keys += ["gamma", "lmbda", "critic_warmup_steps"]
    more.setdefault("policy_model", POLICIES[case["policy"]]())
    if case["has_agent"]:
        more["agent"] = lambda episode, prompt: agent(episode, prompt, case["fails"])
    elif case["replies"]:
        more["environment"] = lambda turn: reply(turn, case["fails"])
    more |= {
        "tokenizer": tokenizer,
        "dataset": ["One", "Two words", "Three of them?"],
        "rewards": [lambda *, completion_ids: [raw_reward(case, x) for x in completion_ids]],
        **(with_pictures(case) if case["sees"] else {}),
    }
    if case["is_mix"]:  # only its first part has the run's player, and only its second a bonus
        alone = {"agent": None, "environment": None, "rewards": [bonus]}
        more["datasets"] = {
            "first": {"source": more.pop("dataset"), "weight": 2},
            "second": {"source": [{"prompt": "Four", "row": "bonus"}], **alone},
        }
    return rollout.fit(
        case["recipe"],
        lora={"rank": 2} if case["policy"].startswith("new") else {},
        stop_token_ids=STOPS,
        save_every_n_steps=1,
        keep_checkpoints=9,
        output_dir=folder,
        **{key: value for key, value in case.items() if key not in not_keys} | more,
    )


def value_model(case):
    if case["has_value_model"]:
        return tiny.scalar("token", vocab=V)
    head = torch.nn.Linear(32, 1)
    head.weight.data, head.bias.data = torch.zeros(1, 32), torch.zeros(1)
    return head


def samples_of(case, out, step=0):
    samples, episodes = [], out.episode_index.tolist()
    for row, completion in enumerate(out.completions):
        whole = [
            x for i, ids in enumerate(out.completions) if episodes[i] == episodes[row] for x in ids
        ]
        ids = out.tokens[row][out.attention_mask[row]].tolist()
        sampled = (out.response_mask[row].nonzero()[:, 0] + len(ids) - len(completion)).tolist()
        group, ending = int(out.prompt_index[row]), out.finish_reasons[row]
        left, in_turn = [], 0
        for place, is_sampled in enumerate(out.response_mask[row].tolist()):
            left += [allowed(case, in_turn if case["has_agent"] else place, in_turn)] * is_sampled
            in_turn = (in_turn + 1) * is_sampled
        sample = Sample(group, ids, sampled, ending, raw_reward(case, whole), left, episodes[row])
        if case.get("partial_rollouts"):
            versions = out.policy_version[row][out.response_mask[row]]
            sample = sample._replace(ages=(step - versions).tolist())
        samples.append(sample)
    return samples


@pytest.fixture
def seen(monkeypatch):
    return watch(monkeypatch)


def watch(monkeypatch, policy=None):
    """The policy before the first step, and each step's samples with the rows of its updates."""
    seen = SimpleNamespace(policy=policy, steps=[], dataset_rows=[])
    collect, update = Collector.collect, Learner._update_once

    def collecting(self, *arguments):
        seen.policy = seen.policy or copy.deepcopy(self.engine.model)
        experience, backlog = collect(self, *arguments)
        seen.steps.append((experience.out, []))
        seen.dataset_rows.append([x.example.columns.get("row") for x in experience.episodes])
        return experience, backlog

    def updating(self, out, targets, rows, *arguments):
        seen.steps[-1][1].append(out[rows])
        return update(self, out, targets, rows, *arguments)

    monkeypatch.setattr(Collector, "collect", collecting)
    monkeypatch.setattr(Learner, "_update_once", updating)
    launch.skip_curves(monkeypatch)
    return seen


def train_and_resume(case, tokenizer, folder):
    fit(case, tokenizer, folder, max_steps=3)
    return fit(case, tokenizer, folder, max_steps=4, resume_from_checkpoint=True).metrics


def train_on_a_rank(rank, case, tokenizer, folder):
    seen = watch(pytest.MonkeyPatch(), policy="sharded")
    metrics = train_and_resume(case, tokenizer, folder)
    if rank == 0:
        (folder / "seen").write_bytes(pickle.dumps((seen.steps, seen.dataset_rows, metrics)))


def train(case, seen, tokenizer, folder):
    """The run's metrics. Several ranks must start from the weights that one process would."""
    if case["ranks"] == 1:
        return train_and_resume(case, tokenizer, folder)
    fit(case, tokenizer, folder.parent / f"{folder.name}-alone", max_steps=1)
    launch.in_group(case["ranks"], train_on_a_rank, case, tokenizer, folder)
    seen.steps, seen.dataset_rows, metrics = pickle.loads((folder / "seen").read_bytes())
    return metrics


def saved_weights(folder):
    shards = [load_file(path) for path in sorted(folder.glob("weights*.safetensors"))]
    return {name: torch.cat([x[name] for x in shards if name in x]) for name in shards[0]}


def assert_trains_as_the_oracle(case, seen, tokenizer, folder):
    metrics = train(case, seen, tokenizer, folder)
    settings = dict(case["optimizer"])
    optimizer = partial(settings.pop("_component_"), **settings)
    critic = value_model(case) if case["recipe"] == "ppo" else None
    oracle = PlainTrainer(seen.policy, critic, optimizer, case)
    first = copy.deepcopy(oracle.weights)
    assert len(seen.steps) == 4
    for step, (out, updates) in enumerate(seen.steps, 1):
        samples = samples_of(case, out, step - 1)
        if case["sees"]:
            samples = list(with_images(case, samples, seen.dataset_rows[step - 1]))
        samples = list(with_bonus(samples, seen.dataset_rows[step - 1]))
        assert len({x.episode for x in samples}) == case["batch_size"] * case["n"]
        # Those that are left out have no number in an update.
        to_train = list(oracle.rewards(samples))
        numbers = sorted({samples[i].episode for i in to_train})
        minibatches = [
            [
                i
                for x in dict.fromkeys(each.episode_index.tolist())
                for i in to_train
                if samples[i].episode == numbers[x]
            ]
            for each in updates
        ]
        for rows, each in zip(minibatches, updates, strict=True):
            assert [samples[i].ids for i in rows] == [x.ids for x in samples_of(case, each)]
        assert Counter(x for rows in minibatches for x in rows) == Counter(
            to_train * case["ppo_epochs"]
        )
        size = case["ppo_batch_size"] or len(samples)
        assert len(minibatches) == case["ppo_epochs"] * -(-len(numbers) // size)
        kl = oracle.step(samples, minibatches)
        if case["kl_coeff"] and kl is not None:
            assert metrics[step - 1]["kl"] == (pytest.approx(kl, abs=1e-3) if step > 1 else 0)
        if case["recipe"] == "ppo" and kl is not None:
            found = metrics[step - 1]["explained_variance"]
            assert found == pytest.approx(oracle.explained_variance, abs=1e-3, rel=1e-3)
        saved = saved_weights(folder / f"checkpoints/step_{step:06}")
        expected = {
            k.replace("_checkpoint_wrapped_module.", ""): x for k, x in oracle.weights.items()
        }
        torch.testing.assert_close(saved, expected, atol=2e-5, rtol=0)
    assert max((x - first[name]).abs().max() for name, x in oracle.weights.items()) > 1e-3
    return oracle


@pytest.mark.parametrize("seed", marks.seeds(3, 91))
def test_any_mix_of_features_gives_the_oracles_weights(seed, seen, tokenizer, tmp_path):
    rng = random.Random(seed)
    case = PLAIN | {key: rng.choice(values) for key, values in CHOICES.items()}
    case |= {"policy": [*POLICIES][seed % len(POLICIES)], "seed": seed}
    case["algorithm"] = ALGORITHMS[seed % len(ALGORITHMS)]
    case |= rng.choice(SAMPLING)
    # The oracle's penalty counts a row's tokens, and a call's counts only its own.
    case["has_agent"] = rng.random() < 0.3 and "presence_penalty" not in case
    if "regex" in case or "min_generated_tokens" in case:
        case["max_generated_tokens"] = 13  # or no row with a reply would end
    if not case["sampling_replay"]:
        case["importance_mask"] = None  # under a filter, it would leave every token out
    case["is_mix"] = rng.random() < 0.4
    case["critic_warmup_steps"] = rng.choice([0, 2]) * (case["recipe"] == "ppo")
    assert_trains_as_the_oracle(case, seen, tokenizer, tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"kl_coeff": 0.2}, id="plain"),
        pytest.param({"policy": "trained LoRA", "kl_coeff": 0.2}, id="a trained adapter"),
        pytest.param({"policy": "PiSSA", "kl_coeff": 0.2, "recipe": "ppo"}, id="PiSSA"),
        pytest.param({"is_mix": True, "replies": True, "skips": True}, id="a mix"),
        pytest.param(
            {"recipe": "ppo", "critic_warmup_steps": 2, "optimizer": OPTIMIZERS[1]}, id="a warm-up"
        ),
        pytest.param({"skips": True}, id="unscored samples"),
        pytest.param({"replies": True, "fails": True}, id="failed samples"),
        pytest.param({"policy": "balanced experts", "max_tokens_per_pass": 20}, id="balancing"),
        pytest.param({"top_p": 0.95, "ppo_epochs": 2, "kl_coeff": 0.2}, id="sampling replay"),
        pytest.param({"presence_penalty": -2.0, "recipe": "ppo"}, id="a penalty"),
        pytest.param({"policy": "balanced experts", "ppo_epochs": 3}, id="routing replay"),
        pytest.param(
            {
                "has_agent": True,
                "optimizer": {"_component_": torch.optim.SGD, "lr": 0.01},
                "fails": True,
                "loss_normalisation": "sequence",
                "ppo_batch_size": 3,
                "kl_coeff": 0.2,
            },
            id="an agent",
        ),
    ],
)
def test_one_feature_gives_the_oracles_weights(changes, seen, tokenizer, tmp_path):
    assert_trains_as_the_oracle(PLAIN | changes, seen, tokenizer, tmp_path)


@pytest.mark.parametrize("seed", marks.seeds(1, 8))
def test_any_mix_with_images_gives_the_oracles_weights(seed, seen, tokenizer, tmp_path):
    rng = random.Random(seed)
    case = PLAIN | {key: rng.choice(values) for key, values in CHOICES.items()}
    case |= {"sees": ["qwen3_vl", "gemma3"][seed % 2], "seed": seed, "n": 3, "batch_size": 3}
    case |= {"train_vision_tower": seed % 4 in (1, 2), "policy": rng.choice(["whole", "new LoRA"])}
    case |= {"has_value_model": False, "importance_mask": None, **rng.choice(SAMPLING[:3])}
    case["max_generated_tokens"] = 48 if case["replies"] else 7
    oracle = assert_trains_as_the_oracle(case, seen, tokenizer, tmp_path)
    has_tower = any("visual" in name or "vision" in name for name in oracle.weights)
    assert has_tower == case["train_vision_tower"]


FEATURES = "agent", "images", "filter", "experts", "mix", "sparse", "partial", "lora", "ranks"


def features_of(row):
    """A row of the Plackett-Burman design of 12. Any three features meet in all eight ways."""
    is_on = [row == 11 or (row + i) % 11 in (1, 3, 4, 5, 9) for i in range(len(FEATURES))]
    return "+".join(compress(FEATURES, is_on))


MOST = "agent+images+filter+experts+sparse+partial+lora"


@pytest.mark.parametrize(
    "features", [MOST, *map(marks.slow, [f"{MOST}+ranks", *map(features_of, range(12))])]
)
def test_features_that_meet_give_the_oracles_weights(features, seen, tokenizer, tmp_path):
    has = SimpleNamespace(**{name: name in features.split("+") for name in FEATURES})
    case = PLAIN | {"has_agent": has.agent, "is_mix": has.mix, "is_sparse": has.sparse}
    case |= {"partial_rollouts": has.partial, "ranks": 1 + has.ranks, "batch_size": 3, "n": 3}
    case |= {"kl_coeff": 0.0 if has.sparse else 0.2, "ppo_batch_size": 5}
    case |= {"old_logprobs": "trainer" if has.filter else "sampler"}
    case |= {"top_p": 0.95} if has.filter else {}
    case["policy"] = "new LoRA" if has.lora else "whole"
    if has.images:
        case["sees"] = "qwen3_vl_moe" if has.experts else "gemma3"
    elif has.experts:
        case["policy"] = "new LoRA on experts" if has.lora else "balanced experts"
    if has.agent and has.mix and has.partial:
        with pytest.raises(ValueError, match=r"partial_rollouts.*agent"):
            fit(case, tokenizer, tmp_path, max_steps=1)
        assert not seen.steps
        return
    assert_trains_as_the_oracle(case, seen, tokenizer, tmp_path)
    if has.partial and not has.agent:  # with an agent, the clock decides what is carried over
        versions = [out.policy_version[out.response_mask].min() for out, _ in seen.steps]
        assert any(version < step for step, version in enumerate(versions))


def test_new_adapters_train_the_routed_experts_too(seen, tokenizer, tmp_path):
    case = PLAIN | {"policy": "new LoRA on experts"}
    oracle = assert_trains_as_the_oracle(case, seen, tokenizer, tmp_path)
    assert sum(bool(x.any()) for k, x in oracle.weights.items() if "experts" in k) == 8


def test_small_updates_of_bf16_weights_add_up_as_the_oracles_do(seen, tokenizer, tmp_path):
    case = PLAIN | {"optimizer": {"_component_": torch.optim.SGD, "lr": 1e-4}}
    policy = tiny.in_dtype(tiny.llama(vocab=V), torch.bfloat16)
    fit(case, tokenizer, tmp_path, max_steps=3, policy_model=policy)
    oracle = PlainTrainer(seen.policy.float(), None, partial(torch.optim.SGD, lr=1e-4), case)
    first = copy.deepcopy(oracle.weights)
    for out, _ in seen.steps:
        oracle.step(samples_of(case, out), [list(range(len(out)))])
    saved = load_file(tmp_path / "checkpoints/step_000003/weights.safetensors")
    for name, weight in oracle.weights.items():
        # The gradients are bf16's, so they are a few percent off.
        assert (saved[name] - weight).norm() < 0.1 * (weight - first[name]).norm(), name


@pytest.mark.parametrize(
    ("changes", "leaves_out"),
    [
        ({"optimizer": OPTIMIZERS[1], "ppo_batch_size": 4}, True),
        marks.slow(
            {"loss_normalisation": "sequence", "old_logprobs": "trainer", "ppo_epochs": 2}, True
        ),
        marks.slow({"algorithm": "cispo", "loss_normalisation": "constant", "replies": True}, True),
        marks.slow({"kl_coeff": 0.2}, False),
        marks.slow({"policy": "balanced experts"}, False),
    ],
)
def test_rows_with_no_advantage_are_not_run(
    changes, leaves_out, seen, tokenizer, tmp_path, monkeypatch
):
    """Most groups are flat here, and with 4 rows to a minibatch, some updates have no other."""
    advantages, loss = [], GRPO.loss

    def watched(self, out, targets, minibatch):
        advantages.append(targets["advantages"].any(1).tolist())
        return loss(self, out, targets, minibatch)

    monkeypatch.setattr(GRPO, "loss", watched)
    case = PLAIN | {"batch_size": 3, "is_sparse": True} | changes
    assert_trains_as_the_oracle(case, seen, tokenizer, tmp_path)
    assert all(all(rows) or rows == [False] for rows in advantages) == leaves_out
    assert (sum(map(len, advantages)) < 4 * 12 * case["ppo_epochs"]) == leaves_out
