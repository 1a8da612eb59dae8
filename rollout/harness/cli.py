"""A recipe as a command: its arguments in, and one message out when something is wrong."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from rollout.harness.config import SAVED_NAME, RunConfig, load_config

Config = TypeVar("Config", bound=RunConfig)


def run(
    recipe: Callable[[Config], None], schema: type[Config], argv: Sequence[str] | None = None
) -> None:
    """Check the config that ``argv`` names against ``schema``, and give it to ``recipe``."""
    parser = argparse.ArgumentParser(
        prog=f"tune run rollout/recipes/{schema.recipe}", description=recipe.__doc__
    )
    parser.add_argument("--config", required=True, help="a bundled config's name, or a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_intermixed_args(argv)
    config = None
    try:
        config = load_config(schema, args.config, args.overrides)
        with config.context():
            recipe(config)
    except (ValueError, TypeError, OSError) as error:
        _stop(f"error: {error}", 1)
    except KeyboardInterrupt as interrupt:
        advice = ""
        if config is not None and (config.folder / SAVED_NAME).exists():
            advice = f" To go on, add output_dir={config.folder} resume_from_checkpoint=true"
        _stop(f"Interrupted.{advice}", getattr(interrupt, "status", 130))


def printable(text: str) -> str:
    """``text`` with its control codes spelled out, so that a terminal never obeys them."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def _stop(message: str, status: int) -> NoReturn:
    print(printable(message), file=sys.stderr)
    sys.exit(status)
