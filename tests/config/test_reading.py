import pytest
from rollout.recipes.generate import Config, generate

from rollout.config import cli
from rollout.config.reading import load_config
from rollout.config.saved import changes, save
from rollout.errors import BadInput, OptionError

WANDB = "metric_logger=torchtune.training.metric_logging.WandBLogger"


def load(*overrides, name="smollm2/generate"):
    return load_config(Config, str(name), overrides)


def test_overrides_are_in_torchtunes_dialect():
    config = load(
        "n=3",
        "top_k=5",
        "top_k=None",
        "~temperature",
        "stop_token_ids=[1, 2]",
        "engine.max_batch_size=4",
        "model=rollout.hub.transformers_model",
        "model.name=other",
        WANDB,
        "metric_logger.tags=[a]",
    )
    sampling = config.sampling
    assert (sampling.n, sampling.top_k, sampling.temperature) == (3, None, 1)
    assert sampling.stop_tokens == [1, 2]
    assert config.engine.max_batch_size == 4
    assert config.model == {"_component_": "rollout.hub.transformers_model", "name": "other"}
    assert config.tokenizer["name"] == "other"


@pytest.mark.parametrize("text", ["007", "lr=1e-5/a.csv", "[v2] prompts.csv", "no", "a: b #1"])
def test_a_text_key_keeps_the_typed_text(text):
    assert load(f"dataset.source={text}").dataset.source == text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("temprature=1", "unknown config key temprature. Did you mean temperature"),
        ("max_new_tokens=1", "Did you mean max_generated_tokens"),
        ("max_batch_size=1", "Did you mean engine.max_batch_size"),
        ("engine.layuot=packed", "Did you mean engine.layout"),
        ("dataset.colum=a", "Did you mean dataset.column"),
        ("tokenizer.nme=a", "Did you mean tokenizer.name"),
        ("metric_logger.logdir=a", "Did you mean metric_logger.log_dir"),
        (f"{WANDB} metric_logger.projct=a", "Did you mean metric_logger.project"),
        ("model=rollout.hub.nothing", "model._component_: cannot import rollout.hub.nothing"),
        ("~tokenizer.name", "tokenizer.name is missing"),
        ("~max_generated_tokens", "max_generated_tokens"),
        ("~nothing", "no such key"),
        ("dataset=a.csv", "such as dataset.source"),
        ("n.x=1", "config key n"),
        ("n", "key=value"),
        ("n=two", "config key n: .*two"),
        ("n=2.5", "config key n"),
        ("n=0", "n must be at least 1"),
        ("n=[", "config key n: cannot read"),
        ("temperature=nan", "temperature must be"),
        ("max_generated_tokens=0", "max_generated_tokens must be at least 1"),
        ("stop_token_ids=2", r"stop_token_ids must be a list, such as \[2\]"),
        ("stop_strings=[yes,007]", "stop_strings must be non-empty strings in quotes"),
        ("max_tokens=1", "Did you mean max_generated_tokens"),
        ("engine.layout=paged", "engine.layout must be one of"),
        ("dataset.chat=maybe", "dataset.chat must be"),
        ("dataset.limit=0", "dataset.limit must be"),
        ("dtype=int8", "dtype must be one of"),
        ("device=gpu", "device: gpu"),
        ("device=cuda:99", "device: cuda:99"),
        ("output_dir=${nothing}", "output_dir.*nothing"),
        ("resume_from_checkpoint=true", "needs the output_dir"),
        (
            "model=torchtune.models.llama3_2.llama3_2_1b ~model.name tokenizer.name=a",
            "needs a checkpointer",
        ),
    ],
)
def test_a_bad_override_is_named(override, message):
    with pytest.raises(BadInput, match=message):
        load(*override.split())


def test_a_list_in_place_of_a_component_is_named():
    with pytest.raises(BadInput, match="environment holds the keys of one component, not a list"):
        load("environment=[1]")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sede: 1", "Did you mean seed"),
        ("engine:\n  max_batchsize: 1", "Did you mean engine.max_batch_size"),
        ("n: 1\nn: 2", "duplicate key n"),
        ("n: [1", "my.yaml is not a valid config"),
        ("42", "my.yaml must hold keys"),
        ("- n", "my.yaml must hold keys"),
        ("", "config key tokenizer"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "my.yaml").write_text(content)
    with pytest.raises(ValueError, match=f"(?s){message}"):
        load(name=tmp_path / "my.yaml")


def test_an_engines_error_carries_the_option_and_speaks_of_config_keys():
    with pytest.raises(OptionError) as raised:
        load("min_generated_tokens=500")
    assert raised.value.option == "min_new_tokens"
    assert str(raised.value) == "min_generated_tokens (500) is above max_generated_tokens (128)"


def test_the_users_own_words_are_never_taken_for_an_options_name():
    with pytest.raises(ValueError, match=r"quotes: \['layout max_new_tokens', 7\]"):
        load("stop_strings=[layout max_new_tokens, 7]")


def test_help_lists_each_key_with_its_default_and_its_meaning(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.run(generate, Config, ["--help"])
    shown = capsys.readouterr().out
    assert "    min_p (None): Sample from the tokens" in shown
    assert "    engine.draft_tokens (4): The most tokens" in shown
    assert "    max_generated_tokens (required): " in shown


def test_an_unknown_name_lists_the_bundled_configs():
    with pytest.raises(ValueError, match="smollm2/generate, transformers/generate"):
        load(name="smollm/generate")


def test_the_saved_config_repeats_the_run_and_holds_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    config = load(
        f"output_dir={tmp_path}",
        "seed=null",
        "temperature=${oc.env:UNSET,0.25}",
        r"stop_strings=['\${x}']",
        "model.name=${oc.env:MY_TOKEN}",
        "metric_logger.log_dir=${output_dir}/mine",
    )
    save(config.saved_form, config.folder)
    saved = tmp_path / "config.yaml"
    assert "temperature: 0.25" in saved.read_text()
    assert "hunter2" not in saved.read_text()
    saved.write_bytes(b"\xef\xbb\xbf" + saved.read_bytes().replace(b"\n", b"\r\n"))
    again = load("output_dir=new", name=saved)
    assert again.metric_logger["log_dir"] == "new/mine"
    assert again.sampling.stop_strings == ["${x}"]
    assert (again.seed, again.tokenizer) == (config.seed, config.tokenizer)
    assert load("seed=null").seed != config.seed


@pytest.mark.parametrize("override", ["engine.draft.name=small", "engine.draft={name: small}"])
def test_an_override_of_a_reference_leaves_the_section_that_it_refers_to(override):
    config = load("model.name=large", "engine.draft=null", "engine={draft: '${model}'}", override)
    assert config.model["name"] == "large"
    assert config.engine.draft == config.model | {"name": "small"}


def test_a_resume_notices_a_key_that_has_become_a_section(tmp_path):
    save(load("seed=0").saved_form, tmp_path)
    changed = changes(load("seed=0", "json_schema={type: object}"), tmp_path)
    assert changed == {"json_schema.type": "'object', and was None"}


def test_a_source_may_be_a_component_in_braces():
    source = "dataset.source={_component_: rollout.configs.dots.rows, count: 3}"
    config = load_config(Config, "smollm2/generate", [source])
    assert config.saved_form["dataset"]["source"]["count"] == 3
