import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from rollout.recipes import generate as recipe

import rollout
from rollout.config import cli
from rollout.data.examples import Example
from rollout.errors import printable
from rollout.offline.rollout_file import RolloutFile
from tests import oracle, tiny
from tests.runs import TEXTS, wandb_records

TUNE = [str(Path(sys.executable).with_name("tune")), "run", "rollout/recipes/generate"]
FIXTURES = Path(__file__).parents[1] / "fixtures"


def rows(folder="out"):
    return [json.loads(line) for line in Path(folder, "rollouts.jsonl").read_text().splitlines()]


def tokens(folder="out"):
    return [row["tokens"] for row in rows(folder)]


@pytest.mark.parametrize("config", ["smollm2/generate", "transformers/generate"])
def test_rows_are_in_prompt_order_with_the_oracles_logprobs(run, config, tokenizer, capsys):
    run("engine.max_batch_size=3", config=config)
    model, written = tiny.llama(vocab=tiny.BYTE_VOCAB), rows()
    assert [(r["version"], r["prompt_index"], r["prompt"]) for r in written] == [
        (1, i, text) for i, text in enumerate(TEXTS) for _ in range(2)
    ]
    assert {row["finish_reason"] for row in written} == {"stop", "length"}
    for row in written:
        assert tokenizer.decode(row["prompt_tokens"]) == f"<s>user: {row['prompt']}</s>assistant: "
        assert row["completion"] == tokenizer.decode(row["tokens"], skip_special_tokens=True)
        expected = oracle.logprobs(model, row["prompt_tokens"], row["tokens"], 0.7)
        assert row["logprobs"] == pytest.approx(expected.tolist(), abs=2e-4)

    shown, (log,) = capsys.readouterr(), Path("out/logs").iterdir()
    generated = sum(map(len, tokens()))
    assert "10/10" in shown.err
    assert "packed layout" in shown.out
    assert re.search(rf"\n{generated} tokens in .* tokens per second\n$", shown.out)
    assert f"generated_tokens:{generated} " in log.read_text()
    for text in (shown.out, log.read_text()):
        assert r"${x} \x1b[2J<b>" in text
        assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", text)


def test_the_saved_config_repeats_the_run(run):
    run("seed=null")
    cli.run(recipe.generate, recipe.Config, ["--config", "out/config.yaml", "output_dir=again"])
    assert rows("again") == rows()
    run("output_dir=other")
    assert tokens("other") != tokens()


def test_the_default_output_dir_is_dated_and_the_default_prompts_are_bundled(run):
    run("output_dir=null", "dataset.source=null", "dataset.limit=3", "dataset.chat=false")
    (dated,) = Path("outputs/generate").iterdir()
    assert re.fullmatch(r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d", dated.name)
    assert len(rows(dated)) == 6


def test_results_are_never_overwritten(run, fails):
    run()
    before = {path: path.read_bytes() for path in Path("out").glob("*.*")}
    assert "already holds results" in fails("seed=1")
    assert "seed is 1, and was 0" in fails("seed=1", "resume_from_checkpoint=true")
    Path("prompts.txt").write_text("\n".join(reversed(TEXTS)))
    assert "the dataset has changed" in fails("resume_from_checkpoint=true")
    assert {path: path.read_bytes() for path in before} == before


def test_a_second_run_and_a_users_own_config_are_kept_apart(run, fails):
    run()
    with RolloutFile(Path("out"), list(map(Example, TEXTS)), 2, resume=True).locked():
        assert "another run is writing to out" in fails("resume_from_checkpoint=true")
    Path("config.yaml").write_text("# mine")
    assert "would replace config.yaml" in fails("output_dir=.")


def test_ctrl_c_says_how_to_go_on(run, monkeypatch, capsys):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(recipe.Report, "add", interrupt)
        with pytest.raises(SystemExit, match="130"):
            run("output_dir=null")
    advice = capsys.readouterr().err.rpartition("To go on, add ")[2].split()
    run(*advice)
    assert len(rows(advice[0].partition("=")[2])) == 10


@pytest.mark.parametrize("kept", [0, 3, 4, 10])
def test_a_resumed_run_equals_an_unbroken_one(run, kept):
    run("seed=null")
    whole, path = tokens(), Path("out/rollouts.jsonl")
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:kept]) + b'{"version": 1, "pro')
    run("seed=null", "resume_from_checkpoint=true", "engine.max_batch_size=1")
    assert tokens() == whole
    assert path.read_bytes().startswith(b"".join(lines[:kept]))


@pytest.mark.usefixtures("arguments")
def test_a_version_1_run_resumes(folder):
    shutil.copytree(FIXTURES / "generate-v1", "out")
    saved, before = Path("out/config.yaml"), rows()
    saved.write_text(saved.read_text().replace("MODEL", str(folder)))
    cli.run(recipe.generate, recipe.Config, ["--config", str(saved), "resume_from_checkpoint=true"])
    assert len(before) == 3
    assert rows()[:3] == before
    assert [list(row) for row in rows()] == [list(before[0])] * 10


@pytest.mark.slow
def test_rows_survive_a_kill_of_tune_run(arguments, run):
    Path("prompts.txt").write_text("\n".join(f"Prompt {i}" for i in range(150)))
    command = [*TUNE, "--config", "transformers/generate", *arguments, "engine.max_batch_size=1"]
    path = Path("out/rollouts.jsonl")
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (path.exists() and path.stat().st_size):
            time.sleep(0.01)
        process.kill()
    assert 0 < path.read_bytes().count(b"\n") < 300
    run("resume_from_checkpoint=true", config="transformers/generate")
    run("output_dir=whole")
    assert tokens() == tokens("whole")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dataset.source=gone.csv", r"no file .*gone\.csv"),
        ("output_dir=prompts.txt/out", "output_dir"),
        ("resume_from_checkpoint=true", "there is no out/rollouts.jsonl"),
        ("temprature=1", "Did you mean temperature"),
    ],
)
def test_bad_input_stops_the_run_before_any_model_loads(fails, override, message):
    assert re.search(f"^error: .*{message}", fails(override, "model.name=/no/such/model"))
    assert not Path("out").exists()


def test_a_prompt_that_does_not_fit_is_named_by_its_line(fails):
    message = fails("engine.max_cache_tokens=50")
    assert re.search(r"prompts.txt, line 4: .*engine\.max_cache_tokens is 50", message)
    assert "stop_token_ids holds the id 999" in fails("stop_token_ids=[999]")
    assert not Path("out").exists()


def test_a_model_that_is_not_there_is_named(fails):
    assert "/no/such/model" in fails("model.name=/no/such/model")


def test_a_torchtune_builder_with_a_checkpointer(run, folder):
    run()
    sizes = "num_layers=2 num_heads=4 num_kv_heads=2 embed_dim=32 intermediate_dim=64"
    sizes += " vocab_size=258 max_seq_len=128 rope_base=10000 scale_factor=1 norm_eps=1e-6"
    run(
        "output_dir=built",
        "model=torchtune.models.llama3_2.llama3_2",
        "~model.name",
        *(f"model.{size}" for size in [*sizes.split(), "tie_word_embeddings=false"]),
        f"tokenizer.name={folder}",
        "checkpointer=torchtune.training.FullModelHFCheckpointer",
        f"checkpointer.checkpoint_dir={folder}",
        "checkpointer.checkpoint_files=[model.safetensors]",
        "checkpointer.model_type=LLAMA3",
    )
    assert tokens("built") == tokens()


def test_dtype_sets_the_weights(run):
    run("temperature=0", "max_generated_tokens=1")
    run("temperature=0", "max_generated_tokens=1", "dtype=bf16", "output_dir=half")
    exact, half = (torch.tensor([r["logprobs"] for r in rows(name)]) for name in ("out", "half"))
    assert 1e-3 < (exact - half).abs().max() < 0.2


def test_wandb_gets_the_throughput_and_a_table_but_no_secret(run, monkeypatch):
    monkeypatch.setenv("MY_FILE", "prompts.txt")
    run(
        "dataset.source=${oc.env:MY_FILE}",
        "metric_logger=torchtune.training.metric_logging.WandBLogger",
        "metric_logger.mode=offline",
    )
    (folder,) = Path("out/logs/wandb").glob("offline-run-*")
    records = list(wandb_records(next(folder.glob("*.wandb"))))
    logged = {".".join(x.nested_key): x.value_json for r in records for x in r.history.item}
    assert json.loads(logged["generated_tokens"]) == sum(map(len, tokens()))
    assert json.loads(logged["tokens_per_second"]) > 0
    config = {x.key: x.value_json for record in records for x in record.config.update}
    assert json.loads(config["dataset"])["source"] == "${oc.env:MY_FILE}"
    table = json.loads(next(folder.glob("files/media/table/*.json")).read_text())
    samples = [dict(zip(table["columns"], line, strict=True)) for line in table["data"]]
    assert [(s["prompt"], s["completion"]) for s in samples] == [
        (row["prompt"], row["completion"]) for row in rows()[::2]
    ]


@pytest.mark.parametrize(
    "draft", ["lookup", "rollout.hub.transformers_model engine.draft.name=${model.name}"]
)
def test_a_draft_changes_no_row_and_its_acceptance_is_reported(run, draft, capsys):
    keys = "temperature=0", "max_generated_tokens=40", "stop_token_ids=[]", "dataset.limit=2"
    run(*keys, "output_dir=plain")
    run(*keys, *f"engine.draft={draft}".split(), "engine.draft_tokens=2", "attention_backend=math")
    assert tokens() == tokens("plain")
    assert re.search(r"[1-9]\d*% of \d+ drafted tokens were accepted", capsys.readouterr().out)


def test_guidance_takes_its_negative_in_the_prompts_form(run, tokenizer):
    run("guidance_scale=3", "negative_prompts=[INST] Be: dull")
    chats = [[{"role": "user", "content": text}] for text in (*TEXTS, "[INST] Be: dull")]
    options = {"n": 2, "seed": 0, "temperature": 0.7, "stop_tokens": range(20), "guidance_scale": 3}
    expected = rollout.generate(
        tiny.llama(vocab=tiny.BYTE_VOCAB),
        chats[:-1],
        negative_prompts=chats[-1:] * 5,
        tokenizer=tokenizer,
        max_new_tokens=12,
        **options,
    )
    assert tokens() == expected.completions


def test_streaming_prints_each_row_whole_in_order_and_as_text(run, capsys):
    run("stream=true", "engine.max_batch_size=3")
    shown = capsys.readouterr().out
    at = 0
    for row in rows():
        at = shown.index(f"Reply:  {printable(row['completion'])}\n", at) + 1
    assert shown.count("Prompt:") == 10
    assert "\x1b" not in shown


def test_the_attention_backend_is_in_force(run, monkeypatch):
    seen, real = set(), torch.nn.functional.scaled_dot_product_attention

    def attention(*args, **options):
        seen.add(torch.backends.cuda.flash_sdp_enabled())
        return real(*args, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    run("attention_backend=math", "engine.layout=padded")
    assert seen == {False}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["engine.draft=ngram"], 'engine.draft must be a model or "lookup"'),
        (["engine.draft_tokens=0"], "engine.draft_tokens must be at least 1"),
        (["engine.compile=true", "engine.layout=packed"], "engine.compile needs"),
        (["attention_backend=fast"], "attention_backend must be auto or one of math, flash"),
        (["attention_backend=cudnn"], "attention_backend allows no backend that takes a mask"),
        (["negative_prompts=Dull"], "no effect while guidance_scale is 1"),
        (["guidance_scale=2", "negative_prompts=[a, b]"], "has 2 entries for 5 prompts"),
    ],
)
def test_modes_that_cannot_work_are_refused_before_the_model_loads(fails, folder, keys, message):
    assert message in fails(*keys, "model.name=absent", f"tokenizer.name={folder}")


def test_a_resume_refuses_rows_whose_prompts_are_now_encoded_otherwise(run, fails):
    def write(template):
        row = {
            "prompt": "Hi",
            "chat_template_kwargs": {"chat_template": template + "{{ messages[0].content }}"},
        }
        Path("rows.jsonl").write_text(json.dumps(row))
        return "dataset.source=rows.jsonl", "dataset.chat=true"

    run(*write("one"))
    assert "line 1 has other tokens now" in fails(*write("two"), "resume_from_checkpoint=true")
