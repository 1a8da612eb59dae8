"""When a row ends, and with what text."""

from weakref import WeakKeyDictionary

from rollout.engine.detokenizer import Detokenizer, decode_whole
from rollout.engine.options import Options
from rollout.engine.row import Row
from rollout.errors import OptionError, OptionName
from rollout.models.tokenizers import Tokenizer


def resolve_stop_tokens(
    options: Options, tokenizer: Tokenizer | None, model_end_ids: list[int], vocab_size: int
) -> frozenset[int]:
    """The ids that end a row, with their defaults. It refuses stops that cannot work."""
    tokens, strings = set(options.stop_tokens or ()), options.stop_strings or ()
    if strings and tokenizer is None:
        raise OptionError("stop_strings", "needs tokenizer=")
    if options.stop_tokens is None:
        tokens.update(index for index in model_end_ids if 0 <= index < vocab_size)
    if tokenizer is not None:
        if options.stop_tokens is None:
            tokens.update(tokenizer.end_ids)
            further_ids = tuple(tokenizer.end_of_turn_ids())
            if options.environment is not None and options.has_tool_schemas:
                further_ids += tuple(tokenizer.ends_of_calls)
            tokens.update(index for index in further_ids if 0 <= index < vocab_size)
        # Special tokens have no text, so as a string one would never match.
        tokens.update(tokenizer.special_ids[x] for x in strings if x in tokenizer.special_ids)
    if tokens and max(tokens) >= vocab_size:
        problem = f"holds the id {max(tokens)}, outside the vocabulary of {vocab_size} tokens"
        raise OptionError("stop_tokens", problem)
    if options.environment is not None and not (tokens or strings):
        needs = OptionName("stop_tokens"), " or stop_strings, which end a turn"
        raise OptionError("environment", "needs ", *needs)
    return frozenset(tokens)


class Stopper:
    """Sets ``finish_reason`` and ``text`` on the rows that their newest token ends."""

    def __init__(self) -> None:
        # For rows with stop strings or turns: the text so far, and the turn that it has reached.
        self._texts: WeakKeyDictionary[Row, tuple[Detokenizer, int]] = WeakKeyDictionary()

    def check(self, row: Row) -> None:
        row.text = self._text_to_stop_string(row) if row.settings.options.stop_strings else None
        if row.text is not None or row.completion[-1] in row.settings.sampling.stop_tokens:
            self.finish(row, "stop")
        elif not row.tokens_left:
            self.finish(row, "length")

    def finish(self, row: Row, reason: str) -> None:
        tokenizer, has_turns = row.settings.tokenizer, row.settings.options.environment is not None
        if row.text is None and tokenizer is not None:
            if has_turns:  # decoding all of it at the end of each turn would take quadratic time
                detokenizer = self._detokenizer(row, len(row.completion))
                row.text = detokenizer.text + detokenizer.partial
            else:
                row.text = decode_whole(tokenizer, row.completion)
            if reason == "stop":
                row.text += _special_stop_string(row, tokenizer)
        if not (has_turns and reason == "stop"):
            self._texts.pop(row, None)
        row.finish_reason = reason

    def _detokenizer(self, row: Row, length: int) -> Detokenizer:
        """The row's own, once it has read so many tokens. It notes where the turn's text starts."""
        assert row.settings.tokenizer is not None
        detokenizer, turn = self._texts.get(row) or (Detokenizer(row.settings.tokenizer), -1)
        if turn != len(row.replies):
            detokenizer.update(row.completion, row.turn_start)
            row.turn_text_start = len(detokenizer.text + detokenizer.partial)
            self._texts[row] = detokenizer, len(row.replies)
        detokenizer.update(row.completion, length)
        return detokenizer

    def _text_to_stop_string(self, row: Row) -> str | None:
        """The text up to the first stop string, if the newest token completes one."""
        options, detokenizer = row.settings.options, self._detokenizer(row, len(row.completion) - 1)
        searched = len(detokenizer.text)
        detokenizer.update(row.completion, len(row.completion))
        if len(row.completion) <= options.min_new_tokens:
            return None
        cuts = []
        for stop in options.stop_strings or ():
            start = detokenizer.text.find(stop, max(row.turn_text_start, searched - len(stop) + 1))
            if start >= 0:
                cuts.append(start + len(stop) if options.include_stop_string else start)
        return detokenizer.text[: min(cuts)] if cuts else None


def _special_stop_string(row: Row, tokenizer: Tokenizer) -> str:
    """What ``include_stop_string`` adds if a special token, which has no text, stopped the row."""
    options = row.settings.options
    if not options.include_stop_string:
        return ""
    stops = options.stop_strings or ()
    return next((x for x in stops if tokenizer.special_ids.get(x) == row.completion[-1]), "")
