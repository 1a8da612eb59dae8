"""The oracle here is the harness's own ``hf`` model, at a batch size of 1."""

import json
from functools import partial
from pathlib import Path

import pytest
from rollout.recipes import eleuther_eval as recipe

from rollout.config import cli
from rollout.engine.options import EngineOptions
from tests import tiny
from tests.engine.cases import count_tokens

pytest.importorskip("lm_eval")
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from rollout.offline import eleuther
from rollout.offline.eleuther import RolloutLM

LONG = "A text that is longer than the context, é included. " * 3


@pytest.fixture
def models():
    """Ours and theirs. The tokenizer adds nothing to a text, as most do not add an end."""
    tokenizer, model = tiny.byte_tokenizer(), tiny.llama(vocab=tiny.BYTE_VOCAB)
    tokenizer.backend_tokenizer.post_processor = None
    theirs = HFLM(model, tokenizer=tokenizer, max_length=40, batch_size=1)
    ours = RolloutLM(model, tokenizer, EngineOptions(), max_length=40, seed=0)
    return ours, theirs


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


@pytest.mark.parametrize("budget", [2048, 1])
def test_loglikelihood_is_the_harnesss(models, budget, monkeypatch):
    monkeypatch.setattr("rollout.scoring.likelihood.TOKENS_PER_FORWARD", budget)
    ours, theirs = models
    greedy = ours.generate_until(requests(*((x, {"max_gen_toks": 1}) for x in "abcdefgh")))
    pairs = [("Is it?", " yes"), ("", "Alone"), ("Is it?", " no"), ("Is ", "it"), (LONG, " end")]
    asked = requests(*pairs, *((a, b) for a, b in zip("abcdefgh", greedy, strict=True) if b))
    found, expected = ours.loglikelihood(asked), theirs.loglikelihood(asked)
    assert [x for x, _ in found] == pytest.approx([x for x, _ in expected], abs=2e-4)
    assert [x for _, x in found] == [x for _, x in expected]
    assert {x for _, x in found} == {True, False}


def test_a_shared_context_is_computed_once(models):
    ours, _ = models
    forwards = count_tokens(ours.model)
    ours.loglikelihood(requests(*((f"Shots. {q}", a) for a in ("xx", "yy", "zz") for q in "AB")))
    assert max(forwards) == len("Shots. ") + 2 + 6


def test_many_documents_with_one_context_run_in_bounded_forwards(models, monkeypatch):
    monkeypatch.setattr("rollout.scoring.likelihood.TOKENS_PER_FORWARD", 100)
    forwards = count_tokens(models[0].model)
    models[0].loglikelihood_rolling(requests(*((f"{i} is a document",) for i in range(100))))
    assert 50 < max(forwards) < 120


def test_rolling_loglikelihood_is_the_harnesss(models):
    ours, theirs = models
    asked = requests((LONG,), ("Short",), ("x" * 40,), ("x" * 41,))
    expected = theirs.loglikelihood_rolling(asked)
    assert ours.loglikelihood_rolling(asked) == pytest.approx(expected, rel=1e-6)
    assert ours.loglikelihood_rolling(requests(("",))) == [0]


def test_generate_until_is_the_harnesss(models):
    ours, theirs = models
    kinds = [{"until": list("abcdefghij"), "max_gen_toks": 20}, {"until": "?", "max_gen_toks": 5}]
    texts = ["One", LONG, "Another prompt", "2", "Five"]
    asked = requests(*((text, kind | {"do_sample": False}) for text in texts for kind in kinds))
    assert ours.generate_until(asked) == theirs.generate_until(asked)


def test_repeats_of_a_sampled_request_differ(models):
    asked = requests(*[("One", {"temperature": 1.0, "max_gen_toks": 9})] * 4)
    assert len(set(models[0].generate_until(asked))) == 4


@pytest.fixture
def run(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*overrides):
        keys = [f"model.name={folder}", "device=cpu", "output_dir=out", "limit=4", *overrides]
        cli.run(recipe.eleuther_eval, recipe.Config, ["--config", "smollm2/eleuther_eval", *keys])

    return run


def results(output="out"):
    return json.loads(Path(output, "results.json").read_text())


def test_the_bundled_config_scores_its_tasks_alike_at_any_batch_size(run, capsys):
    run()
    assert "rollout_larger" in capsys.readouterr().out
    run(
        "batch_size=1", "model=rollout.hub.torchtune_model", "engine.draft=lookup", "output_dir=one"
    )
    many, one = results(), results("one")
    assert many["version"] == 1
    for task in ("rollout_sums", "rollout_larger", "rollout_prompts"):
        assert len(many["samples"][task]) == 4
        assert one["results"][task] == pytest.approx(many["results"][task], abs=1e-4)
    answers = [[row["resps"] for row in x["samples"]["rollout_sums"]] for x in (many, one)]
    assert answers[0] == answers[1]
    assert "rollout_prompts/bits_per_byte:" in next(Path("out/logs").iterdir()).read_text()
    with pytest.raises(SystemExit):
        run()
    assert results() == many


def test_results_keep_every_field_of_format_1(run):
    def fields(value, path=()):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from (
                fields(item, (*path, key)) if isinstance(item, dict | list) else [(*path, key)]
            )

    run("tasks=rollout_sums", "limit=1")
    assert set(fields(results(Path(__file__).parents[1] / "fixtures/eval-v1"))) <= set(
        fields(results())
    )


def test_a_group_of_tasks_is_reported(run, capsys):
    Path("mine").mkdir()
    Path("mine/group.yaml").write_text(
        "group: both\ntask: [rollout_larger, rollout_sums]\naggregate_metric_list: [{metric: acc}]"
    )
    run("tasks=both", "include_path=mine")
    assert "both/acc " in capsys.readouterr().out


def test_a_users_task_runs_in_the_chat_template(run):
    Path("mine").mkdir()
    Path("rows.jsonl").write_text('{"q": "Why?", "a": "So"}\n')
    Path("mine/task.yaml").write_text(
        "task: why\ndataset_path: json\ndataset_kwargs: {data_files: {test: rows.jsonl}}\n"
        "test_split: test\ndoc_to_text: q\ndoc_to_target: a\n"
    )
    run("tasks=why", "include_path=mine", "apply_chat_template=true", "gen_kwargs.max_gen_toks=3")
    assert results()["samples"]["why"][0]["arguments"][0][0] == "<s>user: Why?</s>assistant: "


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("tasks=[rollout_sum]", "Did you mean rollout_sums?"),
        ("tasks=rollout_larger guidance_scale=2", "none of the tasks generates"),
        ("tasks=[]", "tasks must be a list"),
        ("gen_kwargs.num_beams=4", "num_beams=4 is not supported"),
        ("include_path=absent", "include_path: there is no folder"),
        ("batch_size=0", "batch_size must be at least 1"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(run, key, message, capsys, monkeypatch):
    # The harness's own tasks take half a minute to index.
    without_its_own = partial(eleuther.TaskManager, include_defaults=False)
    monkeypatch.setattr(eleuther, "TaskManager", without_its_own)
    with pytest.raises(SystemExit):
        run(*key.split(), "model.name=absent")
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("setting", [{"repetition_penalty": 3.0}, {"no_repeat_ngram_size": 1}])
def test_the_models_generation_config_applies_as_in_the_harness(models, setting):
    ours, theirs = models
    asked = requests(*((text, {"max_gen_toks": 16, "until": []}) for text in ("Hello", "a b a")))
    plain = ours.generate_until(asked)
    ours.model.generation_config.update(**setting)
    assert ours.generate_until(asked) == theirs.generate_until(asked) != plain
    ours.model.generation_config.num_beams = 2
    with pytest.raises(ValueError, match=r"set gen_kwargs\.num_beams=null"):
        ours.generate_until(asked)
