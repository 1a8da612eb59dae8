"""The config keys of every recipe."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from rollout.app.config.trees import Tree
from rollout.distributed.watchdog import RANK_TIMEOUT
from rollout.schema import check_options, option


@dataclass(kw_only=True)
class RunConfig:
    """A recipe's schema is a subclass, which adds keys and extends ``check``."""

    recipe: ClassVar[str]
    can_start_from_checkpoint: ClassVar[bool] = False

    output_dir: str | None = option(None, help="By default, a new dated folder under outputs/.")
    resume_from_checkpoint: Any = option(
        False,
        help="true goes on with the run in output_dir. In training, the path of a checkpoint "
        "starts a new output_dir from it.",
    )
    seed: int | None = option(None, help="By default, one is drawn and saved.")
    rank_timeout: float = option(
        RANK_TIMEOUT, at_least=1, at_most=1e6, help="Seconds until a silent rank ends the job."
    )
    collective_timeout: float = option(
        1800, at_least=1, at_most=1e6, help="Seconds that a rank waits for the others."
    )

    def __post_init__(self) -> None:
        self.saved_form: Tree = {}  # what goes into config.yaml. ``load_config`` sets it
        self.has_caller = False  # whether ``rollout.fit`` runs it, and hands the policy back

    @classmethod
    def for_tree(cls, tree: Tree) -> type[Self]:
        """The schema that the config as written, ``tree``, is checked against."""
        return cls

    @classmethod
    def defaults_for(cls, written: Any) -> Tree:
        """The defaults that follow from the values in ``written``, and replace the schema's."""
        return {}

    def check(self) -> None:
        """Raise for any value that is wrong whatever the model. A subclass calls this first."""
        check_options(self)

    def context(self) -> AbstractContextManager[None]:
        """The context that the recipe runs in."""
        return nullcontext()

    @property
    def folder(self) -> Path:
        return Path(str(self.output_dir)).expanduser()

    @property
    def origin(self) -> Path | None:
        """The checkpoint of another run from which this one starts."""
        path = self.resume_from_checkpoint
        return Path(path) if isinstance(path, str) else None
