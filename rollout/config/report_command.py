"""``rollout report``: a run's folder as one HTML file."""

from pathlib import Path

from omegaconf import OmegaConf

from rollout.config import saved
from rollout.config.secrets import secrets_in, without_secrets
from rollout.config.trees import read_tree
from rollout.errors import InputError
from rollout.files import write_text
from rollout.terminal import say
from rollout.trainer.folder import EVALUATIONS, METRICS, count_rows
from rollout.trainer.report import report


def write_report(run: Path, output: Path | None) -> None:
    if not (count_rows(run / METRICS) or count_rows(run / EVALUATIONS)):
        raise InputError(f"{run} has no steps in {METRICS}. Give a training run's output_dir.")
    output = output or run / "report.html"
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"the report's name must end in .html, and is {output}")
    tree = read_tree(path) if (path := run / saved.FILE_NAME).exists() else {}
    config = OmegaConf.to_yaml(without_secrets(tree, secrets_in(tree))) if tree else ""
    write_text(output, report(run, config))
    say(f"The report is in {output}")
