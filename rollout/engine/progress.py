"""The progress bar of generation."""

from tqdm import tqdm

from rollout.result import Stats


class ProgressBar:
    """Counts finished rows, and shows the tokens of ``stats``. It appears with the first rows."""

    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._bar: tqdm | None = None

    def expect(self, rows: int, *, done: int = 0) -> None:
        """Add ``rows`` to the total. At first, ``done`` of them may have finished earlier."""
        if self._bar is None:
            # With miniters=0, the token count moves even while no row ends.
            self._bar = tqdm(total=rows, initial=done, unit="row", miniters=0)
        else:
            self._bar.total = (self._bar.total or 0) + rows

    def update(self, finished: int) -> None:
        if self._bar is None:
            return
        tokens, seconds = self._stats.generated, self._stats.seconds
        self._bar.set_postfix_str(f"{tokens} tokens, {tokens / seconds:.0f}/s", refresh=False)
        self._bar.update(finished)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
