"""The GPU's kernels and its whole loop on a CPU. ``test_triton`` runs these in the interpreter."""

import pytest
import torch

import rollout
from rollout.cache.device_table import DeviceTable
from rollout.errors import logged_faults
from rollout.kernels import cuda
from rollout.kernels.cuda import checks, paged_attention, rowwise, sampling
from tests import marks, oracle, tiny, tiny_vision
from tests.engine.replies import OFTEN, reply_of
from tests.gpu import twins
from tests.gpu.replaying import Recording, noticing_waits, use_recorder
from tests.scoring.test_routing_replay import assert_kept_what_the_model_chooses
from tests.tiny import SETTINGS, nearly

PROMPTS = [[5, 6, 7, 8, 9, 1], [5, 6, 7, 8, 2], [3]]
OPTIONS = {"max_new_tokens": [3, 5, 5], "seed": 0}
ONE_KEY_HEAD = {"num_key_value_heads": 1}  # the interpreter runs one program at a time


@pytest.fixture(autouse=True)
def recordings(as_gpu, monkeypatch):
    """The kind of each step that is recorded. Steps of up to 4 tokens have their keys split."""
    kinds, prepare = [], DeviceTable.prepare_fixed
    latest = []

    def prepare_fixed(table, model, spans):
        inputs = prepare(table, model, spans)
        latest[:] = [len(inputs.tokens) if spans.is_decode else "prefill"]
        return inputs

    def record(step):
        recording = Recording(step)
        kinds.append(latest[0] if recording.output.is_floating_point() else "sampling")
        return recording

    use_recorder(monkeypatch, record, noticing_waits)
    monkeypatch.setattr(DeviceTable, "prepare_fixed", prepare_fixed)
    for module in ("cache.device_table", "engine.sampling"):
        monkeypatch.setattr(
            f"rollout.{module}.bucket", lambda t: t + t % 2 if t < 5 else t + -t % 8
        )
    monkeypatch.setattr("rollout.engine.sampling.SAMPLED_AT_ONCE", 2)
    monkeypatch.setattr(paged_attention, "processor_count", lambda device: 1)
    monkeypatch.setattr(paged_attention, "_MAX_SPLITS", 2)
    return kinds


def run(model, prompts=PROMPTS, *, engine=None, **options):
    """On the GPU's path, with the oracle's logprobs and the CPU's tokens."""
    out = rollout.generate(model, prompts, **(engine or {}), **OPTIONS | options)
    oracle.assert_matches(model, prompts, out)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "DEVICE_TYPE", "cuda")
        assert out.completions == rollout.generate(model, prompts, **OPTIONS | options).completions
    return out


@pytest.fixture
def no_fallback():
    yield
    assert logged_faults <= {"compiling"}


@pytest.fixture
def llama():
    return tiny.hf("llama", **ONE_KEY_HEAD)


@pytest.fixture
def one_layer():
    """For a test of the loop, and not of what one layer hands to the next."""
    return tiny.hf("llama", num_hidden_layers=1, **ONE_KEY_HEAD)


@pytest.mark.parametrize(
    "case", [twins.ATTENTION_CASES[0], *map(marks.slow, twins.ATTENTION_CASES[1:])]
)
def test_attention_equals_its_twin(case):
    twins.assert_attention_equals_its_twin(*case, "cpu")


def test_the_samplers_kernels_equal_their_twins():
    twins.assert_top_p_keeps_what_a_sort_keeps("cpu")
    twins.assert_random_numbers_have_the_same_bits("cpu")


def test_sizes_that_are_no_power_of_two_pass_the_checks_in_half_precision():
    cpu, half = torch.device("cpu"), torch.float16
    assert checks.norm_works(cpu, half, 72, half)
    assert checks.norm_works(cpu, torch.float32, 72, half)  # as under autocast
    assert checks.swiglu_works(cpu, half)
    assert checks.rotation_works(cpu, half, 9, 3, 24, True)
    assert checks.attention_works(cpu, half, 3, 1, 24, None)
    assert checks.sampling_works(cpu, half)


MODELS = {
    "qwen3": lambda: tiny.hf("qwen3", **SETTINGS["qwen3"], **ONE_KEY_HEAD),
    "gemma2": lambda: tiny.hf("gemma2", **SETTINGS["gemma2"], **ONE_KEY_HEAD, attention="eager"),
    "torchtune llama with LoRA": lambda: tiny.tune("llama3_2", lora=True, num_kv_heads=1),
    "peft's LoRA": lambda: tiny.with_peft_lora(tiny.hf("qwen2", **ONE_KEY_HEAD)),
    "LoRA on some layers": lambda: tiny.with_peft_lora(
        tiny.hf("llama", **ONE_KEY_HEAD), target_modules=["v_proj", "up_proj"]
    ),
    "experts": lambda: tiny.hf("qwen3_moe", **SETTINGS["qwen3_moe"], **ONE_KEY_HEAD),
    "torchtune qwen2": lambda: tiny.tune("qwen2", num_layers=1),
}


@pytest.mark.parametrize("name", [*[*MODELS][:2], *map(marks.slow, [*MODELS][2:])])
def test_replayed_steps_match_the_oracle(name, recordings, no_fallback):
    assert run(MODELS[name]()).stats.reused == 4
    assert sorted(map(str, recordings)) == ["2", "4", "sampling", "sampling"]


def test_prefill_chunks_and_replies_are_replayed(one_layer, recordings, small_prefill, no_fallback):
    small_prefill(5)
    options = {"environment": reply_of, "stop_tokens": OFTEN, "max_new_tokens": 8, "n": 2}
    out = run(one_layer, tiny.prompts(3, 14, 6), engine={"max_batch_size": 3}, **options)
    assert out.lengths.sum() > out.response_mask.sum()
    assert "prefill" in recordings


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 9, "min_p": 0.1, "top_logprobs": 2},
        {"min_new_tokens": 4, "stop_tokens": range(230)},
        marks.slow({"temperature": 0}),
        marks.slow({"guidance_scale": 1.5}),
        {"presence_penalty": 1.0},
    ],
)
def test_sampling_is_replayed_unless_it_reads_the_rows(options, recordings, tokenizer):
    model = tiny.hf("llama", vocab_size=300, num_hidden_layers=1, **ONE_KEY_HEAD)  # a padded one
    out = run(model, PROMPTS[1:], tokenizer=tokenizer, max_new_tokens=6, **options)
    assert out.responses.max() < tiny.BYTE_VOCAB
    assert ("sampling" in recordings) == ("presence_penalty" not in options)


@pytest.mark.slow
@pytest.mark.parametrize("has_lora", [False, True])
def test_autocast_is_as_close_to_fp32_as_the_models_own_forward(llama, has_lora, no_fallback):
    model, prompts = tiny.with_peft_lora(llama) if has_lora else llama, tiny.prompts(*[2, 3] * 8)
    with torch.no_grad():
        with torch.autocast("cpu", torch.float16):
            out = rollout.generate(model, prompts, max_new_tokens=3, seed=0, return_logits=True)
            rows = [a + b[:-1] for a, b in zip(prompts, out.completions, strict=True)]
            own = torch.stack([oracle.logits(model, ids)[-3:] for ids in rows])
        truth = torch.stack([oracle.logits(model, ids)[-3:] for ids in rows])
    assert 0 < (out.logits - truth).abs().mean() < 1.15 * (own - truth).abs().mean()


def test_rows_that_are_set_aside_under_a_window(small_pages, recordings, no_fallback):
    model = tiny.hf("mistral", **SETTINGS["mistral"], num_hidden_layers=1, **ONE_KEY_HEAD)
    options = {"max_new_tokens": 7, "top_p": 0.9, "return_logits": True}
    out = run(model, engine={"max_cache_tokens": 18}, **options)
    assert out.stats.recomputed
    chosen = out.logits.log_softmax(2).gather(2, out.responses[:, :, None])[:, :, 0]
    torch.testing.assert_close(chosen, out.logprobs)
    assert recordings


@pytest.mark.slow
@pytest.mark.parametrize("has_draft", [False, True])
def test_guidance_turns_and_drafts_together(llama, has_draft, small_pages, no_fallback):
    engine = {"draft": nearly(llama) if has_draft else None, "max_cache_tokens": 30}
    options = {"guidance_scale": 1.2, "environment": reply_of, "stop_tokens": OFTEN}
    out = run(llama, PROMPTS[:2], engine=engine, max_new_tokens=9, **options)
    assert bool(out.stats.accepted) == has_draft
    assert out.lengths.sum() > out.response_mask.sum()


def test_a_session_records_once_until_it_pauses(one_layer, recordings, no_fallback):
    with rollout.Engine(one_layer).session() as session:
        for prompts, expected in (([[1]], 1), (tiny.prompts(20, 3), 1), ([[2]], 2)):
            if expected == 2:
                with session.paused():
                    tiny.randomize(one_layer, seed=2)
            session.add(prompts, max_new_tokens=4)
            while session.unfinished:
                session.step()
            out = session.take()
            out.prompt_index -= out.prompt_index[0].item()
            oracle.assert_matches(one_layer, prompts, out)
            assert recordings.count(2) == expected


def test_a_model_with_a_hook_is_not_replayed_so_the_hook_runs_at_every_step(llama, recordings):
    calls = []
    llama.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    out = rollout.generate(llama, PROMPTS[2:], max_new_tokens=4)
    assert (len(calls), recordings) == (4, [])
    oracle.assert_matches(llama, PROMPTS[2:], out)


def test_a_layer_whose_hook_changes_its_rotary_tables_rotates_by_those(llama):
    def reverse(module, args, kwargs):
        cos, sin = kwargs["position_embeddings"]
        return args, kwargs | {"position_embeddings": (cos, -sin)}

    llama.model.layers[1].register_forward_pre_hook(reverse, with_kwargs=True)
    out = rollout.generate(llama, PROMPTS[:1], max_new_tokens=1)
    oracle.assert_matches(llama, PROMPTS[:1], out)


def test_a_step_that_waits_for_the_device_is_never_recorded(
    one_layer, recordings, fresh_checks, caplog, monkeypatch
):
    monkeypatch.setattr(rowwise, "swiglu", lambda a, b: a * a.sigmoid() * b + 0 * a.sum().item())
    run(one_layer, PROMPTS[2:], max_new_tokens=5)
    (record,) = caplog.records
    assert "run without a CUDA graph" in record.message
    assert recordings == ["sampling"]


@pytest.mark.parametrize("fault", ["differs", "does not build"])
def test_faulty_kernels_are_reported_once_and_not_used(
    llama, fault, fresh_checks, caplog, monkeypatch
):
    def spoil(module, name):
        real = getattr(module, name)

        def faulty(*args):
            if fault == "does not build":
                raise RuntimeError("ptxas failed")
            return torch.utils._pytree.tree_map(lambda x: x * 1.001, real(*args))

        monkeypatch.setattr(module, name, faulty)

    spoil(paged_attention, "attention")
    spoil(sampling, "segment_sums")
    for name in ("rotate", "swiglu"):
        spoil(rowwise, name)
    run(llama, PROMPTS[2:], max_new_tokens=3)
    spoil(rowwise, "add_and_norm")
    checks.norm_works.cache_clear()
    run(llama, PROMPTS[2:], max_new_tokens=3)
    reported = [record.message.split()[1] for record in caplog.records]
    assert sorted(reported) == ["activation", "attention", "norm", "rotary", "sampling"]


@pytest.mark.slow
def test_replayed_steps_keep_their_routing_and_their_sets(recordings, small_prefill, no_fallback):
    small_prefill(4)
    model = tiny.hf("qwen3_moe", **SETTINGS["qwen3_moe"], **ONE_KEY_HEAD)
    out = run(model, keep_routing=True, keep_sampling_mask=True, top_p=0.955)
    assert {2, 4, "sampling"} <= set(recordings)
    assert_kept_what_the_model_chooses(model, out)
    assert {x for mask in out.sampling_mask for x in mask.is_listed.tolist()} == {False, True}
    replayed = rollout.score(model, out, replay=True)
    torch.testing.assert_close(replayed, out.sampling_logprobs, atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3"])
def test_steps_after_an_image_are_replayed(name, recordings, no_fallback):
    pair = tiny_vision.build(name, **ONE_KEY_HEAD)
    chats = [[tiny_vision.user(tiny_vision.picture(seed, (16, 24)))] for seed in range(2)]
    out = rollout.generate(pair[0], chats, tokenizer=pair[1], max_new_tokens=4, seed=0)
    tiny_vision.assert_matches(*pair, chats, out)
    assert 2 in recordings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "engine"),
    [({}, {}), (SETTINGS["qwen3"], {"draft": "lookup"}), ({}, {"max_batch_size": 5})],
)
def test_a_prompts_samples_read_its_keys_once(settings, engine, monkeypatch, no_fallback):
    monkeypatch.setattr("rollout.cache.device_table._MIN_SHARED", 4)
    monkeypatch.setattr(paged_attention, "tile_tokens", lambda h, kv: 2)
    found, find = [], DeviceTable._find_groups
    monkeypatch.setattr(DeviceTable, "_find_groups", lambda *x: found.append(find(*x)) or found[-1])
    run(tiny.hf("qwen3", **ONE_KEY_HEAD, **settings), n=3, engine=engine, max_new_tokens=[2, 4, 3])
    first = next(groups for groups in found if groups is not None)
    if not engine:  # each third sample is alone, and the third prompt is too short
        assert first[4, :9].tolist() == [5, 5, 0, 4, 4, 0, 0, 0, 0]
