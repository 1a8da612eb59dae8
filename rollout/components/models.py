"""A model as a config names it."""

from dataclasses import dataclass, replace

from rollout import components
from rollout.components import COMPONENT, Node
from rollout.errors import InputError


@dataclass(frozen=True)
class ModelSource:
    """The component that builds a model, and perhaps a checkpointer that brings its weights."""

    key: str
    node: Node
    checkpointer: Node | None = None
    checkpointer_key: str = "checkpointer"

    @property
    def has_random_weights(self) -> bool:
        """Whether the component is one of torchtune's builders, which load nothing."""
        return self.node[COMPONENT].startswith("torchtune.models.")

    def check(self) -> None:
        components.check(self.key, self.node)
        if self.checkpointer is not None:
            components.check(self.checkpointer_key, self.checkpointer, supplied=["output_dir"])
        elif self.has_random_weights:
            raise InputError(
                f"{self.key}: {self.node[COMPONENT]} builds a model with random weights, so the "
                f"config needs a {self.checkpointer_key}"
            )

    def has_same_files_as(self, other: "ModelSource") -> bool:
        """Whether the two checkpointers read the same weights."""
        ours, theirs = self.checkpointer or {}, other.checkpointer or {}
        return all(
            ours.get(key) == theirs.get(key) for key in ("checkpoint_dir", "checkpoint_files")
        )

    def without_output_dir(self) -> "ModelSource":
        """For a training run, which writes into its own folder alone."""
        if self.checkpointer is None:
            return self
        kept = {key: value for key, value in self.checkpointer.items() if key != "output_dir"}
        return replace(self, checkpointer=kept)
