"""A recipe as a command: its arguments in, and one message out when its input is wrong."""

import argparse
import logging
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from omegaconf import MISSING
from tqdm import tqdm

from rollout.config import saved
from rollout.config.devices import choose_device
from rollout.config.keys import keys_of, naming_engine_keys
from rollout.config.reading import load_config
from rollout.config.run_config import RunConfig
from rollout.distributed.ranks import ALONE, Ranks
from rollout.distributed.watchdog import Job, process_count
from rollout.errors import BadInput, UserCodeError, WriteError, format_traceback, printable
from rollout.schema import help_entry

ConfigT = TypeVar("ConfigT", bound=RunConfig)
Recipe = Callable[[ConfigT, Ranks], Any]
_AS_AN_OPTION = re.compile(r"^--(?!config=)(?=[\w.-]+=)")  # wandb's sweeps pass --key=value


def run(recipe: Recipe[ConfigT], schema: type[ConfigT], argv: Sequence[str] | None = None) -> None:
    """Check the config that ``argv`` names against ``schema``, and give it to ``recipe``."""
    words = [_AS_AN_OPTION.sub("", word) for word in (sys.argv[1:] if argv is None else argv)]
    args = _parser(recipe, schema).parse_intermixed_args(words)
    job = Job(_show) if process_count() > 1 else None
    config = None
    try:
        agree = job.first_ranks_value if job else None
        config = load_config(schema, args.config, args.overrides, agree)
        ranks = ALONE
        if job:
            device = choose_device(config.device)
            ranks = job.join(device, config.rank_timeout, config.collective_timeout)
        execute(recipe, config, ranks)
        if job:
            job.leave()
    except (BadInput, OSError) as error:
        if isinstance(error, UserCodeError) and error.__cause__ is not None:
            _show(format_traceback(error.__cause__))
        message = str(error)
        if isinstance(error, WriteError) and (advice := _how_to_resume(config)):
            message += f". What was saved before is whole.{advice}"
        if job:
            job.fail(message)
        _exit(f"error: {message}", 1)
    except KeyboardInterrupt as interrupt:
        _exit_interrupted(interrupt, config, job)
    except (Exception, SystemExit) as error:
        if not job:
            raise
        job.fail(format_traceback(error), peer_may_be_gone=True)


def execute(recipe: Recipe[ConfigT], config: ConfigT, ranks: Ranks) -> Any:
    """Run the recipe on a checked config, and return what it returns."""
    saved.require_same_on_all_ranks(config.saved_form, config.resume_from_checkpoint is True, ranks)
    with naming_engine_keys(), _showing_warnings(), config.context():
        return recipe(config, ranks)


def _parser(recipe: Callable[..., Any], schema: type[RunConfig]) -> argparse.ArgumentParser:
    entries = [
        help_entry(f"{name} ({'required' if key.default == MISSING else key.default})", key.help)
        for name, key in keys_of(schema).items()
    ]
    parser = argparse.ArgumentParser(
        prog=f"rollout run {schema.recipe}",
        description=recipe.__doc__,
        epilog="\n".join(["config keys, with their defaults:", *entries]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--config", required=True, help="a bundled config's name, or a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    return parser


def _exit_interrupted(
    interrupt: KeyboardInterrupt, config: RunConfig | None, job: Job | None
) -> NoReturn:
    message, status = "Interrupted." + _how_to_resume(config), getattr(interrupt, "status", 130)
    if job is None:
        _exit(message, status)
    if not getattr(interrupt, "on_all_ranks", False):
        job.fail(message, status)
    job.leave()
    _exit(message if job.rank == 0 else "", status)


def _how_to_resume(config: RunConfig | None) -> str:
    if config is None or not (config.folder / saved.FILE_NAME).exists():
        return ""
    return f" To go on, add output_dir={config.folder} resume_from_checkpoint=true"


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(printable(record.getMessage()), file=sys.stderr)  # above any progress bar


@contextmanager
def _showing_warnings() -> Iterator[None]:
    logger, handler = logging.getLogger("rollout"), _WarningHandler(logging.WARNING)
    logger.addHandler(handler)
    propagated, logger.propagate = logger.propagate, False  # a library may have set up the root
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagated


def _show(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def _exit(message: str, status: int) -> NoReturn:
    if message:
        _show(message)
    sys.exit(status)
