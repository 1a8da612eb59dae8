"""Agents' calls, with the engine's features mixed, against the model's own forward on one row."""

import copy
from concurrent.futures import ThreadPoolExecutor
from itertools import compress, groupby, product

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

import rollout
from tests import marks, oracle, plain_replay, tiny_vision
from tests.distributed import launch
from tests.engine.test_images import TALL, A, B, built
from tests.server.test_images import asking, client

pytestmark = pytest.mark.filterwarnings("ignore:Found an incompatible version of torchao")
FEATURES = "filter", "experts", "lora", "ranks"
MIXES = ["+".join(compress(FEATURES, x)) for x in product([True, False], repeat=len(FEATURES))]
TOP_K = 5
# The picture of each call, for each episode. The first two have the same ids.
EPISODES = [[A, TALL], [B, None], [None, A], [None, None]]


def policy(features):
    model, processor = built("qwen3_vl_moe" if "experts" in features else "gemma3")
    model = copy.deepcopy(model)
    if "lora" in features:
        torch.manual_seed(0)
        layers = r".*language_model.*(q|v)_proj"
        config = LoraConfig(r=2, target_modules=layers, init_lora_weights=False)
        model = get_peft_model(model, config)
    return model, processor


@torch.no_grad()
def update(model):
    torch.manual_seed(1)
    for weight in (x for x in model.parameters() if x.requires_grad):
        change = 0.02 * torch.randn(weight.shape)
        if isinstance(weight, DTensor):
            change = distribute_tensor(change, weight.device_mesh, weight.placements)
        weight += change


def call(episode, messages, picture):
    messages.append(asking(picture) if picture else {"role": "user", "content": "Go on"})
    with client(episode) as own:
        reply = own.chat.completions.create(model="policy", messages=messages)
    messages.append(reply.choices[0].message)


def play(model, processor, pictures, features):
    """Each episode calls once before an update, and once after it."""
    options = {"max_new_tokens": 5, "stop_tokens": [], "keep_routing": "experts" in features}
    options |= {"keep_sampling_mask": True, "top_k": TOP_K if "filter" in features else None}
    engine = rollout.Engine(model, tokenizer=processor, max_batch_size=3)
    with engine.serve(**options) as server, ThreadPoolExecutor() as pool:
        episodes = [server.episode(seed) for seed in range(len(pictures))]
        chats = [[] for _ in episodes]
        list(pool.map(call, episodes, chats, [first for first, _ in pictures]))
        with server.paused():
            update(model)
        list(pool.map(call, episodes, chats, [second for _, second in pictures]))
        return server.take(episodes)


@torch.no_grad()
def assert_exact(rank, features):
    (old, processor), (new, _), (model, _) = (policy(features) for _ in range(3))
    update(new)
    pictures = EPISODES
    if dist.is_initialized():  # one rank has all the pictures but one
        pictures = [EPISODES[:2], EPISODES[2:]][rank]
        for layer in (x for x in model.modules() if type(x).__name__.endswith("DecoderLayer")):
            fully_shard(layer)
        fully_shard(model)
    out = play(model, processor, pictures, features)
    assert out.response_mask.sum() == 10 * len(pictures)
    is_new = out.response_mask & (out.policy_version == 1)
    assert is_new.sum() == 5 * len(pictures)

    close = {"atol": oracle.TOLERANCE, "rtol": 0}
    scored, replayed = (rollout.score(model, out, replay=x) for x in (False, True))
    torch.testing.assert_close(scored[is_new], out.logprobs[is_new], **close)
    torch.testing.assert_close(replayed[is_new], out.sampling_logprobs[is_new], **close)
    placeholders = [getattr(old.config, f"{x}_token_id", None) for x in ("image", "video")]
    allowed = [x for x in range(len(processor.tokenizer)) if x not in placeholders]
    for row, episode in enumerate(out.episode_index.tolist()):
        ids = out.tokens[row][out.attention_mask[row]].tolist()
        count = sum(x == old.config.image_token_id for x, _ in groupby(ids))
        first, columns = len(ids) - int(out.lengths[row]), out.response_mask[row].nonzero()[:, 0]
        shown = [x for x in pictures[episode] if x][:count]
        inputs = tiny_vision.inputs_of(processor, ids, shown, (first + columns).tolist())
        logits = [own(**inputs).logits[0] for own in (old, new)]
        for column in columns.tolist():
            scores = logits[out.policy_version[row, column]][first + column - 1]
            left = torch.full_like(scores, -torch.inf)
            left[allowed] = scores[allowed]
            left = plain_replay.filtered(left, top_k=TOP_K * ("filter" in features))
            for found, expected in ((out.logprobs, scores), (out.sampling_logprobs, left)):
                expected = expected.log_softmax(0)[ids[first + column]]
                torch.testing.assert_close(found[row, column], expected, **close)


@pytest.mark.parametrize("features", [MIXES[1], *map(marks.slow, MIXES[:1] + MIXES[2:])])
def test_calls_with_pictures_across_an_update_have_the_models_own_logprobs(features):
    if "ranks" in features:
        launch.in_group(2, assert_exact, features)
    else:
        assert_exact(0, features)
