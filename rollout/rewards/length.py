"""A reward that depends on a sample's length alone."""

from collections.abc import Sequence

from rollout.schema import checked


class overlong_penalty:
    """DAPO's penalty: 0 for a short sample, and falling in a line to -1 at the longest.

    It counts the tokens that the policy sampled, and no replies.

    Args:
        max_completion_len: The tokens at which it reaches -1. Usually ``max_generated_tokens``.
        soft_punish_cache: How many tokens before that it starts to fall.
    """

    def __init__(self, max_completion_len: int, soft_punish_cache: int) -> None:
        longest = checked("max_completion_len", max_completion_len, int, at_least=1)
        self._span = checked("soft_punish_cache", soft_punish_cache, int, above=0, at_most=longest)
        self._free_tokens = longest - self._span

    def __call__(
        self, *, completion_ids: Sequence[list[int]], response_masks: Sequence[list[bool]] = ()
    ) -> list[float]:
        lengths = list(map(sum, response_masks)) or list(map(len, completion_ids))
        slopes = [(self._free_tokens - length) / self._span for length in lengths]
        return [max(min(slope, 0.0), -1.0) for slope in slopes]
