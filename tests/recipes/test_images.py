"""The recipes on a checkpoint that sees. ``test_against_the_oracle.py`` checks their updates."""

import json
from pathlib import Path

import datasets
import openai
import pytest
import torch
from PIL import Image
from transformers import (
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
)

import rollout
from rollout.config import command
from rollout.config.loader import load_tokenizer
from rollout.errors import InputError
from tests import runs, tiny, tiny_vision
from tests.distributed import launch
from tests.tiny_vision import picture, user

pytestmark = pytest.mark.filterwarnings("ignore:Found an incompatible version of torchao")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    for part in tiny_vision.build("idefics3"):
        part.save_pretrained(path)
    return path


@pytest.fixture(autouse=True)
def _pictures(train):
    for seed in range(3):
        picture(seed).save(f"{seed}.png")
    prompt = [{"role": "user", "content": "Which?"}]
    rows = [{"prompt": prompt, "image": f"{x}.png", "letters": "abc"} for x in range(3)]
    rows.append({"prompt": prompt, "letters": "abc", "image": None})
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))


def changed_parts(folder, other):
    first, last = (
        AutoModelForImageTextToText.from_pretrained(x).state_dict() for x in (folder, other)
    )
    return {name.split(".")[1] for name in first if not torch.equal(first[name], last[name])}


@pytest.mark.parametrize("lora", ["lora.rank=null", "lora.rank=2"])
def test_the_tower_and_its_projector_are_trained_only_if_that_is_asked_for(lora, train, folder):
    train("grpo", "max_steps=1", lora)
    assert changed_parts(folder, "out/policy") - {"weight"} == {"text_model"}
    train("grpo", "max_steps=1", lora, "train_vision_tower=true", "output_dir=all")
    assert changed_parts(folder, "all/policy") >= {"text_model", "vision_model", "connector"}
    command.main(["export", "all", "exported"])
    assert not changed_parts("all/policy", "exported")


def test_the_export_has_the_runs_processor_and_the_samples_their_images(train):
    own = "tokenizer._component_=rollout.hub.processor", "tokenizer.do_image_splitting=false"
    own += ("policy_model._component_=rollout.hub.transformers_model",)
    logger = "metric_logger._component_=torchtune.training.metric_logging.WandBLogger"
    train(
        "ppo",
        "max_steps=1",
        "eval.source=data.jsonl",
        "eval.on_training_prompts=true",
        logger,
        *own,
    )
    processor = AutoProcessor.from_pretrained("out/policy")
    assert processor.image_processor.do_image_splitting is False
    model = AutoModelForImageTextToText.from_pretrained("out/policy")
    out = rollout.generate(
        model, chats := [[user(picture(0))]], tokenizer=processor, max_new_tokens=2
    )
    tiny_vision.assert_matches(model, processor, chats, out)
    for rows in (runs.history(name="samples"), runs.history(name="eval")[0]["samples"]):
        paths = {path for row in rows for path in row["images"] or ()}
        assert [Image.open(Path("out", x)).copy().size for x in paths] == [(40, 24)] * 3
    (record,) = Path("out").rglob("*.wandb")  # a table's artifact lists the files of its images
    assert b"media/images/" in record.read_bytes()


def test_a_frozen_tower_reads_each_image_once_in_a_run(fit):
    (model, processor), calls = tiny_vision.build("idefics3"), []
    model.model.vision_model.register_forward_hook(lambda *_: calls.append(None))
    fit(policy_model=model, tokenizer=processor, dataset="data.jsonl", max_steps=2, kl_coeff=0.1)
    assert len(calls) == 3


def test_a_resume_notices_a_changed_image(train, run):
    train("grpo", "max_steps=1")
    keys = "dataset.source=data.jsonl", "output_dir=samples"
    run(*keys, "dataset.limit=2", config="transformers/generate")
    run(*keys, "resume_from_checkpoint=true", config="transformers/generate")
    picture(7).save("1.png")
    problem = train.fails("grpo", "max_steps=2", "resume_from_checkpoint=true")
    assert "the dataset's prompts are not those of" in problem
    with pytest.raises(SystemExit):
        run(*keys, "resume_from_checkpoint=true", config="transformers/generate")
    assert "line 3 has changed" in train.capsys.readouterr().err


def test_rewards_and_environments_get_pil_images_and_a_reset_may_return_one(fit):
    (model, processor), seen = tiny_vision.build("gemma3"), []

    class Game:
        def reset(self, image):
            return user(image.rotate(180) if image else picture(9), "Turned")["content"]

    def reward(*, prompts, image, prompt_ids):
        seen.extend(zip(prompts, image, prompt_ids, strict=True))
        return [float(x) for x in range(len(prompts))]

    keys = {"dataset": "data.jsonl", "max_steps": 1, "shuffle": False}
    fit(policy_model=model, tokenizer=processor, rewards=[reward], environment_factory=Game, **keys)
    prompt, image, ids = seen[0]
    assert image.tobytes() == picture(0).tobytes()
    assert prompt[0]["content"][1]["image"].tobytes() == picture(0).rotate(180).tobytes()
    chat = [user(picture(0), "Which?", picture(0).rotate(180), "Turned")]
    assert ids == tiny_vision.prompt_ids(processor, chat)


def test_an_agent_can_send_its_prompt_as_it_gets_it(fit):
    model, processor = tiny_vision.build("gemma3")

    def agent(episode, prompt):
        client = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key)
        return client.chat.completions.create(model="policy", messages=prompt).usage.prompt_tokens

    keys = {"dataset": {"source": "data.jsonl", "limit": 3}, "max_steps": 1, "rewards": []}
    run = fit(policy_model=model, tokenizer=processor, agent=agent, **keys)
    expected = len(tiny_vision.prompt_ids(processor, [user(picture(0), "Which?")]))
    assert run.metrics[0]["reward"] == expected
    assert run.metrics[0]["logprob_gap"] < 2e-4


def test_a_model_that_reads_the_policys_rows_must_see(fit):
    model, processor = tiny_vision.build("gemma3")
    keys = {"policy_model": model, "tokenizer": processor, "dataset": "data.jsonl"}
    critic = tiny.scalar("token", vocab=tiny_vision.VOCAB)
    with pytest.raises(InputError, match=r"value_model must read .* line 1 has an image, and this"):
        fit("ppo", value_model=critic, **keys)


def test_bad_keys_are_named(train, fit):
    keys = "tokenizer._component_=rollout.hub.processor", "tokenizer.do_splitting=false"
    assert "do_splitting is no setting of its images" in train.fails("grpo", *keys)
    with pytest.raises(InputError, match="train_vision_tower needs a processor"):
        fit(train_vision_tower=True, dataset=["Hi"])
    with pytest.raises(InputError, match=r"line 1: .*rollout.hub.processor"):
        fit(dataset="data.jsonl", output_dir="other")


def test_the_bundled_config_draws_its_own_pictures(train, folder):
    keys = f"policy_model.name={folder} output_dir=out max_steps=1 batch_size=2 n=2 eval.holdout=1"
    train.command("grpo", ["--config", "smolvlm/grpo", *keys.split(), "dataset.source.count=3"])
    assert [len(row["images"]) for row in runs.history(name="samples")] == [1] * 4
    keys += " output_dir=own dataset.source=data.jsonl "
    train.command("grpo", ["--config", "smolvlm/grpo", *keys.split(), runs.rewards("noisy")])
    assert runs.history("own", "samples")[0]["prompt"] == "user: Which?"


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ([{"prompt": "Which?", "file_name": "0.png"}], "'file_name' is not the column image"),
        ([{"prompt": "Which?", "img": [picture(0)]}], "'img' is not the column image"),
        (
            [{"prompt": "<image>", "images": x} for x in (["0.png"], [])],
            "row 2: the prompt has an <image> mark",
        ),
    ],
)
def test_pictures_that_the_policy_would_not_see_are_refused(fit, folder, rows, problem):
    with pytest.raises(InputError, match=problem):
        fit(policy_model=str(folder), tokenizer=str(folder), dataset=rows)


def test_a_processor_that_would_change_the_ids_of_text_is_not_chosen(folder):
    node = {"_component_": "rollout.hub.tokenizer", "name": str(folder)}
    assert hasattr(load_tokenizer(node, None), "image_processor")
    without_bos = "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert not hasattr(load_tokenizer(node, without_bos), "image_processor")


@pytest.mark.slow
def test_ranks_generate_and_reward_images_that_have_no_path(arguments):
    model, processor = tiny_vision.build("gemma3")
    model.config.num_labels = 1
    critic = tiny.randomize(AutoModelForSequenceClassification.from_config(model.config))
    for part, name in ((model, "sees"), (processor, "sees"), (critic, "critic")):
        part.save_pretrained(name)
    rows = [{"prompt": [user(None, "Which?")], "image": picture(x)} for x in range(4)]
    datasets.Dataset.from_list(rows).to_parquet("rows.parquet")
    critic_node = "{_component_: rollout.hub.value_model, name: critic}"
    reward = f"rewards=[{{_component_: rollout.rewards.reward_model, model: {critic_node}}}]"
    keys = [*arguments, "model.name=sees", "dataset.source=rows.parquet", "best_of_n=true", reward]
    keys = ["--config", "transformers/generate", *keys]
    launch.Ranks(2, launch.recipe, "generate", keys).wait().require_success()
    command.main(["run", "generate", *keys, "resume_from_checkpoint=true"])
    assert len({row["reward"] for row in runs.history(name="rollouts")}) == 8
    for seed, row in enumerate(runs.history(name="best")):
        with Image.open(row["messages"][0]["content"][0]["image"]) as saved:
            assert saved.tobytes() == picture(seed).tobytes()
