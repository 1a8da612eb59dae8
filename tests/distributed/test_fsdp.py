"""A user's own FSDP2 model, on two real processes."""

import gc
import warnings
import weakref
from contextlib import suppress
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import rollout
from rollout.distributed import fsdp
from rollout.models.stages import layers_of
from rollout.scoring import head
from tests import oracle, tiny
from tests.distributed import launch

pytest.importorskip("torchtune")
PROMPTS, NEW = tiny.prompts(9, 2, 5), [3, 21, 5]


def shard(model, *others, **options):
    options["mesh"] = dist.init_device_mesh("cpu", (2,))
    for each in (*layers_of(model), *others, model):
        fully_shard(each, **options)
    return model


def by_table(model):
    """torchtune's ``custom_sharded_layers``."""
    return shard(model, model.tok_embeddings, model.output, reshard_after_forward=True)


def checkpointed(model):
    for index, layer in enumerate(model.layers):
        model.layers[index] = checkpoint_wrapper(layer)
    return shard(model)


def hf_checkpointed(model):
    model.activation_checkpointing_enable()
    return shard(model.train())


def with_lora():
    from peft import LoraConfig, get_peft_model

    model = tiny.randomize(get_peft_model(tiny.llama(), LoraConfig(r=2, lora_alpha=1)))
    return model.eval()


WAYS = {
    "by layer": (tiny.llama, shard),
    "root alone": (tiny.llama, lambda x: fully_shard(x, mesh=dist.init_device_mesh("cpu", (2,)))),
    "norm and head": (
        tiny.llama,
        lambda x: shard(x, x.model.embed_tokens, [x.model.norm, x.lm_head]),
    ),
    "kept gathered": (tiny.llama, partial(shard, reshard_after_forward=False)),
    "tied and capped": (partial(tiny.hf, "gemma2", attention="eager"), shard),
    "checkpointed": (tiny.llama, hf_checkpointed),
    "peft": (with_lora, shard),
    "torchtune tied": (partial(tiny.wide_llama, "torchtune"), shard),
    "torchtune tables": (partial(tiny.tune, "mistral"), by_table),
    "torchtune checkpointed": (partial(tiny.tune, "llama3_2", lora=True), checkpointed),
}


def follows_the_plain_model(rank):
    head.LOGITS_PER_CHUNK = 4 * tiny.VOCAB  # so the ranks' heads run unequally often
    for way, (build, spread) in WAYS.items():
        print(way, flush=True)
        plain, model = build(), spread(build())
        optimizers = [torch.optim.SGD(x.parameters(), lr=0.01) for x in (plain, model)]
        for shares in ([[0], [1, 2]], [[0, 1, 2], []]):  # the second round sees new weights
            own = [PROMPTS[i] for i in shares[rank]]
            out = rollout.generate(model, own, max_new_tokens=9)
            assert len(out) == len(own)
            if own:
                oracle.assert_matches(plain, own, out)
            out = rollout.generate(model, PROMPTS, max_new_tokens=NEW, seed=0)
            rows = zip(PROMPTS, out.completions, strict=True)
            (sum(oracle.logprobs(plain, *row).sum() for row in rows) / 2).backward()
            with torch.no_grad():
                assert (rollout.score(model, out) - out.logprobs).abs().max() < 2e-4
            rollout.score(model, out[shares[rank]]).sum().backward()
            oracle.assert_same_gradients(model, plain)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    for kind in ("token", "torchtune"):
        alone, critic = tiny.scalar(kind), shard(tiny.scalar(kind))
        out = rollout.generate(tiny.llama(), PROMPTS, max_new_tokens=NEW, seed=0)
        (rollout.values(alone, out).sum() / 2).backward()
        rollout.values(critic, out[[[0, 1, 2], []][rank]]).sum().backward()
        oracle.assert_same_gradients(critic, alone)


def test_logprobs_and_gradients_are_the_plain_models_however_it_is_sharded():
    launch.in_group(2, follows_the_plain_model)


def gives_the_same_bits(rank):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, output_dtype=torch.bfloat16)
    mixed = partial(shard, mp_policy=policy)
    names = "by layer", "norm and head", "checkpointed", "peft", "torchtune checkpointed"
    with_lora = partial(tiny.tune, "llama3_2", lora=True), shard
    warnings.filterwarnings("error", ".*returned a view tensor")
    for build, spread in [*(WAYS[name] for name in names), with_lora, (tiny.llama, mixed)]:
        model = spread(build())
        out = rollout.generate(model, PROMPTS, max_new_tokens=NEW, seed=0, batch_invariant=True)
        own = out[[[0], [1, 2]][rank]]
        logprobs = rollout.score(model, own, batch_invariant=True)
        assert torch.equal(logprobs, own.logprobs)
        logprobs.sum().backward()
        if spread is not mixed:
            plain, rows = build(), zip(PROMPTS, out.completions, strict=True)
            (sum(oracle.logprobs(plain, *row).sum() for row in rows) / 2).backward()
            oracle.assert_same_gradients(model, plain)


@pytest.mark.slow
def test_batch_invariance_holds_however_the_model_is_sharded():
    launch.in_group(2, gives_the_same_bits)


def keeps_its_promises(rank):
    plain, model = tiny.llama(), shard(tiny.llama())
    gathers, real = [], fsdp.gather_whole

    def gather(tensor):
        gathers.append(weakref.ref((whole := real(tensor)).untyped_storage()))
        return whole

    fsdp.gather_whole = gather
    before = dist.group.WORLD._get_sequence_number_for_group()
    rollout.generate(model, PROMPTS, max_new_tokens=1 + 30 * rank, draft="lookup")
    collectives = dist.group.WORLD._get_sequence_number_for_group() - before
    assert collectives == len(list(model.parameters())) == len(gathers)
    stream = rollout.Engine(model).stream(PROMPTS, max_new_tokens=9)
    next(stream)
    assert gathers[-1]() is not None
    stream.close()
    gc.collect()
    assert not any(each() for each in gathers)
    assert all(isinstance(weight, DTensor) for weight in model.parameters())

    # The model's own forward leaves the root gathered, and a load then changes only the shards.
    shards = list(model.parameters())
    with torch.no_grad():
        model(torch.tensor([PROMPTS[0]]))
        for weight in (*shards, *plain.parameters()):
            weight.mul_(0.9)
    oracle.assert_matches(plain, PROMPTS, rollout.generate(model, PROMPTS, max_new_tokens=9))

    out = rollout.generate(plain, PROMPTS, max_new_tokens=NEW, seed=0)
    (rollout.score(plain, out).sum() / 2).backward()
    model.set_requires_gradient_sync(False)
    rollout.score(model, out[[[0], []][rank]]).sum().backward()
    assert all(weight.grad is None for weight in shards)
    model.set_requires_gradient_sync(True)
    rollout.score(model, out[[[1], [2]][rank]]).sum().backward()
    oracle.assert_same_gradients(model, plain)

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.bfloat16)
    mixed, half = shard(tiny.llama(), mp_policy=policy), tiny.in_dtype(tiny.llama(), torch.bfloat16)
    out, expected = (rollout.generate(x, PROMPTS, max_new_tokens=9, seed=0) for x in (mixed, half))
    assert torch.equal(out.logprobs, expected.logprobs)
    assert torch.equal(rollout.score(mixed, out), rollout.score(half, out))

    mixing = shard(tiny.llama())
    mixing.model.norm.register_forward_hook(lambda _, __, x: x + x.mean(1, keepdim=True))
    with pytest.raises(ValueError, match="depend on its neighbours"):
        rollout.generate(mixing, PROMPTS, max_new_tokens=3)
    split = tiny.llama()
    parallelize_module(split, dist.init_device_mesh("cpu", (2,)), {"lm_head": ColwiseParallel()})
    with pytest.raises(ValueError, match="tensor parallelism"):
        rollout.Engine(split)


def runs_a_session_across_an_update(rank):
    """The second rank has no rows, so it never steps."""
    plain, model = tiny.llama(), shard(tiny.llama())
    prompts = PROMPTS if rank == 0 else []
    with rollout.Engine(model).session() as session:
        ids = session.add(prompts, max_new_tokens=6, temperature=0)
        for _ in range(2 if prompts else 0):
            session.step()
        with session.paused(), torch.no_grad():
            for weight in (*model.parameters(), *plain.parameters()):
                weight.mul_(0.8)
        while session.unfinished:
            session.step()
        out = session.take(ids)
    for prompt, completion in zip(prompts, out.completions, strict=True):
        assert completion[2:] == oracle.greedy(plain, prompt + completion[:2], 4)
    assert all(isinstance(weight, DTensor) for weight in model.parameters())

    with rollout.Engine(model).session() as session:
        with suppress(KeyError), session.paused():
            raise KeyError
        with pytest.raises(RuntimeError, match="a pause has failed"):  # and waits for no rank
            session.step()


def test_a_session_gathers_new_weights_after_a_pause_on_every_rank():
    launch.in_group(2, runs_a_session_across_an_update)


def test_weights_are_gathered_once_a_call_in_the_compute_dtype_and_then_freed():
    launch.in_group(2, keeps_its_promises)
