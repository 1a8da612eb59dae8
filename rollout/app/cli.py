"""A recipe as a command: its arguments in, and one message out when something is wrong."""

import argparse
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from rollout.app.config.loading import SAVED_NAME, RunConfig, load_config
from rollout.app.loading import choose_device
from rollout.app.output.terminal import printable
from rollout.distributed.watchdog import Job, process_count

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
    job, config = Job(_show) if process_count() > 1 else None, None
    try:
        config = load_config(schema, args.config, args.overrides, *([job.settle] if job else []))
        if job:
            device = choose_device(getattr(config, "device", "cpu"))
            job.connect(device, config.rank_timeout, config.collective_timeout)
            config.require_same_on_all_ranks()
        with config.context():
            recipe(config)
        if job:
            job.leave()
    except (ValueError, TypeError, OSError) as error:
        if job:
            job.fail(str(error))
        _stop(f"error: {error}", 1)
    except KeyboardInterrupt as interrupt:
        message, status = "Interrupted.", getattr(interrupt, "status", 130)
        if config is not None and (config.folder / SAVED_NAME).exists():
            message += f" To go on, add output_dir={config.folder} resume_from_checkpoint=true"
        if job and not getattr(interrupt, "together", False):
            job.fail(message, status)
        if job:
            job.leave()
        _stop(message * (not job or job.rank == 0), status)
    except (Exception, SystemExit) as error:
        if not job:
            raise
        job.fail("".join(traceback.format_exception(error)).strip(), may_be_an_echo=True)


def _show(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def _stop(message: str, status: int) -> NoReturn:
    if message:
        _show(message)
    sys.exit(status)
