import json
import os
import runpy
import socket
import sys
import threading
from pathlib import Path

import pytest
import torch

import rollout
from examples import plain_ppo
from rollout.advantages import gae
from tests import oracle, tiny

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_plain_loop_is_short_and_learns(tokenizer):
    assert len((EXAMPLES / "plain_ppo.py").read_text().splitlines()) < 80
    policy, critic = tiny.llama(vocab=tiny.BYTE_VOCAB), tiny.scalar("sequence", tiny.BYTE_VOCAB)

    torch.nn.init.zeros_(critic.score.weight)

    def letters(texts):
        return [sum(c.isascii() and c.isalpha() for c in text) / 16 for text in texts]

    settings = {"steps": 25, "lr": 0.01, "kl_coeff": 0.002}
    first, *_, last = plain_ppo.train(policy, critic, tokenizer, ["1", "2:2"], letters, **settings)
    assert first < 0.3 < 0.7 < last


def test_its_advantages_need_no_mask():
    mask = torch.arange(6) < torch.tensor([[6], [1], [4]])
    rewards, values = torch.randn(2, 3, 6) * mask
    torch.testing.assert_close(plain_ppo.gae(rewards, values), gae(rewards, values, mask, 1, 0.95))


@pytest.fixture
def checked_calls(monkeypatch):
    """Each result of the engine, which is compared with the weights of its moment."""
    results, real = [], rollout.generate

    def generate(model, *arguments, **options):
        results.append(out := real(model, *arguments, **options))
        p = out.prompt_length
        pairs = zip(out.tokens[:, :p], out.attention_mask[:, :p], strict=True)
        prompts = [ids[real_ones].tolist() for ids, real_ones in pairs]
        is_mixed = hasattr(model, "_original_forward")  # then the oracle rounds to bf16 too
        tolerance = 0.2 if is_mixed else oracle.TOLERANCE / out.temperature
        assert oracle.worst_error(model, prompts, out) < tolerance
        return out

    for name in ("rollout.generate", "rollout.api.generate"):
        monkeypatch.setattr(name, generate)
    return results


@pytest.fixture
def trl():
    """accelerate keeps a trainer's precision, for the whole process."""
    yield pytest.importorskip("trl")
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(True)
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


@pytest.mark.parametrize(("chat", "bf16", "lora"), [(0, False, 0), (1, True, 0), (1, True, 1)])
def test_trl_trains_on_the_engines_tokens(trl, chat, bf16, lora, checked_calls, tmp_path):
    from datasets import Dataset
    from peft import LoraConfig

    from examples import trl_grpo

    model, seen = tiny.llama(vocab=tiny.BYTE_VOCAB), []
    before = oracle.logits(model, [1, 2])

    def reward(completion_ids, **_):
        seen.append(completion_ids)
        return [float(sum(ids) % 5) for ids in completion_ids]

    prompts = [[{"role": "user", "content": x}] if chat else x for x in ("Hi", "A longer one")]
    settings = {"max_steps": 2, "num_generations": 4, "max_completion_length": 6, "bf16": bf16}
    settings |= {"temperature": 0.7, "learning_rate": 0.01, "use_cpu": True, "save_strategy": "no"}
    trl.GRPOTrainer(
        model=model,
        processing_class=tiny.byte_tokenizer(),
        rollout_func=trl_grpo.generate,
        reward_funcs=reward,
        peft_config=LoraConfig(task_type="CAUSAL_LM") if lora else None,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        args=trl.GRPOConfig(str(tmp_path), **settings),
    ).train()
    assert seen == [out.completions for out in checked_calls]
    assert [len(out) for out in checked_calls] == [8, 8]
    assert all(out.stats.reused > out.stats.prefilled for out in checked_calls)
    assert (oracle.logits(model, [1, 2]) - before).abs().max() > 0.05


def test_torchtunes_recipe_trains_on_the_engines_tokens(checked_calls, tmp_path, monkeypatch):
    generation = pytest.importorskip("torchtune.generation")
    from tests.recipes.mistral import CONFIG, tiny_keys

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(generation, "generate", generation.generate)  # so that it is put back
    keys = [*tiny_keys()[1], "dtype=fp32", "optimizer_in_bwd=False", "compile=False"]
    keys += ["max_generated_tokens=6", "min_response_length=null", "dataset.column=prompt"]
    monkeypatch.setattr(sys, "argv", ["recipe", "--config", str(CONFIG), *keys])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(EXAMPLES / "torchtune_ppo.py"), run_name="__main__")
    assert not stop.value.code
    assert [len(out) for out in checked_calls] == [4] * 6
    assert json.loads(next(Path("out").rglob("config.json")).read_text())["model_type"] == "mistral"


@pytest.mark.slow
def test_the_openenv_example_trains_against_its_server(tokenizer, tmp_path):
    import uvicorn

    from examples import openenv_grpo, openenv_server

    server = uvicorn.Server(uvicorn.Config(openenv_server.app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        run = openenv_grpo.train(
            f"http://127.0.0.1:{listener.getsockname()[1]}",
            policy_model=tiny.llama(vocab=tiny.BYTE_VOCAB, context=256),
            tokenizer=tokenizer,
            output_dir=tmp_path,
            stop_token_ids=list(range(100, 130)),
            max_generated_tokens=160,
            max_steps=5,  # more sessions than the server holds at once, so they must be closed
            seed=0,
        )
        server.should_exit = True
        thread.join()
    assert [row["environment_errors"] for row in run.metrics] == [0] * 5
    assert all(row["turns"] > 2 and row["grad_norm"] > 0 for row in run.metrics)
