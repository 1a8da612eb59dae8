"""How a run explains itself: the terminal, the curves and ``rollout report``."""

import os
import shutil
import socket
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

from rollout.config.command import main
from rollout.trainer.plot import figure_of
from tests import tiny_vision
from tests.recipes import agents
from tests.runs import history, lines

BROWSER = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
OWN_TAGS = """html head meta title link style body h1 h2 h4 p ul li img details summary div table
    tbody tr th td pre section article header b span mark small dl dt dd"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def report(run="out"):
    main(["report", str(run)])
    return Page(Path(run, "report.html").read_text())


def finished(*, completion_ids):
    return [float(ids[-1] in range(100, 140)) for ids in completion_ids]


def nothing(*, completions):
    return [0] * len(completions)


CAUSES = {
    "every sample was cut off at 3 tokens, and every reward was 0": [
        "rewards.0=tests.trainer.test_report.finished",
        "min_generated_tokens=3",
        "max_generated_tokens=3",
    ],
    "of the samples ended by themselves. Read some": [
        "rewards.0=tests.trainer.test_report.nothing"
    ],
    "optimizer.lr, which was 0.5, is probably too high": ["optimizer.lr=0.5"],
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_terminal_names_a_cause_once_and_so_does_the_report(train, recipe, capsys, cause):
    train(recipe, *CAUSES[cause], "kl_coeff=0")
    printed, text = capsys.readouterr().out, report().text
    for each in CAUSES:
        assert printed.count(each) == text.count(each) == (each == cause)


def test_a_sound_run_has_no_finding_and_a_dead_part_has_one(fit, capsys):
    def sometimes(completion_ids, is_dead=None):
        return [0 if dead else sum(x) for x, dead in zip(completion_ids, is_dead, strict=True)]

    datasets = {x: [{"prompt": x, "is_dead": x == "dead"}] for x in ("alive", "dead")}
    fit(datasets=datasets, rewards=[sometimes], max_steps=7)
    said = [x for x in capsys.readouterr().out.splitlines() if "signal" in x or "too high" in x]
    assert len(said) == 1
    assert "Step 5: dead has given no signal in its last 5 steps: every reward was 0" in said[0]


def test_the_curves_have_no_empty_panel_and_no_legend_over_a_curve(train, recipe):
    rewards = (
        "rewards=[{_component_: tests.recipes.toy.spy}, {_component_: tests.recipes.toy.noisy}]"
    )
    train(
        recipe, "datasets={a: data.jsonl, _b: data.jsonl}", rewards, "eval.holdout=1", "kl_coeff=0"
    )
    (figure := figure_of(history(), history(name="eval"))).draw_without_rendering()
    titles = " ".join(axes.get_title() for axes in figure.axes)
    assert all(x in titles for x in ("ended", "equal rewards", "gradient"))
    assert ("value loss" in titles, "KL" in titles) == (recipe == "ppo", False)
    assert all(axes.lines and axes.get_visible() for axes in figure.axes)
    legends = [x.get_legend() for x in figure.axes if x.get_legend()]
    labels = {text.get_text() for text in legends[0].get_texts()}
    assert labels >= {"training", "held out", "a", "_b", "a, held out", "reward/spy"}
    for box in (legend.get_window_extent() for legend in legends):
        assert not any(box.overlaps(axes.get_window_extent()) for axes in figure.axes)
        assert figure.bbox.contains(box.x0, box.y0)


def test_samples_are_whole_groups(train):
    train("grpo", "n=6", "batch_size=6", "max_steps=1")
    samples = lines("out/samples.jsonl")
    assert [x["group"] for x in samples] == [0] * 6 + [2] * 6 + [4] * 6
    rows = Path("data.jsonl").read_text().splitlines()
    for sample in samples:
        line = rows[int(sample["where"].rpartition(" ")[2]) - 1]
        assert sample["row"]["letters"] in line
        assert sample["prompt"] in line


@pytest.mark.parametrize("fixture", ["run-v2", "run-v3"])
def test_a_run_of_an_earlier_release_has_a_report(fixture, tmp_path):
    (source,) = Path(__file__).parents[1].glob(f"fixtures/{fixture}/**/metrics.jsonl")
    assert "steps" in report(shutil.copytree(source.parent, tmp_path / "run")).text


def test_a_report_needs_a_run_and_replaces_none_of_its_files(train, capsys):
    train("grpo", "max_steps=1")
    for arguments, message in (([], "has no steps"), (["out/metrics.jsonl"], "must end in .html")):
        with pytest.raises(SystemExit):
            main(["report", "out" if arguments else "nowhere", *arguments])
        assert message in capsys.readouterr().err


@pytest.fixture
def hostile(fit):
    """A run with images, calls and markup in every text. Its links lead to a silent listener."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        text = f"</pre>\"'><script src={url}></script><img src={url}>{{{{7*7}}}}"
        model, processor = tiny_vision.build("idefics3")

        def reward(completions, log_extra, password=None):
            log_extra(text, [text] * len(completions))
            return list(range(len(completions)))

        row = {"prompt": text, "answer": text, "data_source": text}
        datasets = {
            "seen": [row | {"image": tiny_vision.picture(0)}],
            "played": {"source": [row], "agent": lambda episode: agents.talk(episode, "<i>Go", 2)},
        }
        rewards = [{"_component_": reward, "password": "open sesame"}]
        keys = {"policy_model": model, "tokenizer": processor, "max_steps": 1, "batch_size": 2}
        fit(datasets=datasets, rewards=rewards, **keys)
        main(["report", "fitted"])
        yield Path("fitted/report.html").resolve(), text
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def assert_is_all_text(page, text):
    assert {tag for tag, _ in page.tags} <= set(OWN_TAGS.split())
    images = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert [x.partition(";")[0] for x in images] == ["data:image/png", "data:image/jpeg"]
    assert page.text.count(text) >= 12
    assert "<i>Go" in page.text
    assert "open sesame" not in page.text
    assert sum(tag == "article" for tag, _ in page.tags) == 4


def test_users_and_models_text_stays_text(hostile):
    assert_is_all_text(Page(hostile[0].read_text()), hostile[1])


@pytest.mark.slow
@pytest.mark.skipif(BROWSER is None, reason="it needs Chromium")
def test_a_browser_reads_it_so_too_and_fetches_nothing(hostile, tmp_path):
    options = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    options += "disable-component-update disable-sync dump-dom" + " no-sandbox" * (
        os.geteuid() == 0
    )
    command = [BROWSER, *(f"--{x}" for x in options.split()), f"--user-data-dir={tmp_path}/browser"]
    shown = subprocess.run(
        [*command, hostile[0].as_uri()], capture_output=True, text=True, timeout=90
    )
    assert_is_all_text(Page(shown.stdout), hostile[1])
