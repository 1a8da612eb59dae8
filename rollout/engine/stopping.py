"""When a row ends, and with what text."""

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
        further_ids = list(model_end_ids)
        if tokenizer is not None:
            tokens.update(tokenizer.end_ids)
            further_ids += tokenizer.end_of_turn_ids()
            if options.environment is not None and options.has_tool_schemas:
                further_ids += tokenizer.ends_of_calls
        tokens.update(index for index in further_ids if 0 <= index < vocab_size)
    if tokenizer is not None:
        # Special tokens have no text, so as a string one would never match.
        tokens.update(tokenizer.special_ids[x] for x in strings if x in tokenizer.special_ids)
    if tokens and max(tokens) >= vocab_size:
        problem = f"holds the id {max(tokens)}, outside the vocabulary of {vocab_size} tokens"
        raise OptionError("stop_tokens", problem)
    if options.environment is not None and not (tokens or strings):
        needs = OptionName("stop_tokens"), " or stop_strings, which end a turn"
        raise OptionError("environment", "needs ", *needs)
    return frozenset(tokens)


def stop_if_ended(row: Row) -> None:
    """Set ``finish_reason`` and ``text``, if the row's newest token ends it."""
    row.text, row.cut_text = None, ""
    if row.settings.options.stop_strings:
        _cut_at_stop_string(row)
    if row.text is not None or row.completion[-1] in row.settings.sampling.stop_tokens:
        finish(row, "stop")
    elif not row.tokens_left:
        finish(row, "length")


def finish(row: Row, reason: str) -> None:
    tokenizer, options = row.settings.tokenizer, row.settings.options
    has_turns = options.environment is not None
    if row.text is None and tokenizer is not None:
        if has_turns:  # decoding all of it at the end of each turn would take quadratic time
            row.text = _detokenizer(row, len(row.completion)).whole_text
        else:
            row.text = decode_whole(tokenizer, row.completion)
        if reason == "stop" and options.include_stop_string:  # a special token has no text
            stops, last = options.stop_strings or (), row.completion[-1]
            row.text += next((x for x in stops if tokenizer.special_ids.get(x) == last), "")
    if not (has_turns and reason == "stop"):
        row.detokenizer = None
    row.finish_reason = reason


def _detokenizer(row: Row, length: int) -> Detokenizer:
    """The row's own, once it has read so many tokens. It notes where the turn's text starts."""
    assert row.settings.tokenizer is not None
    detokenizer = row.detokenizer = row.detokenizer or Detokenizer(row.settings.tokenizer)
    if row.turn_text_start is None:
        detokenizer.update(row.completion, row.turn_start)
        row.turn_text_start = len(detokenizer.whole_text)
    detokenizer.update(row.completion, length)
    return detokenizer


def _cut_at_stop_string(row: Row) -> None:
    """Give the row its text up to the first stop string, if the newest token completes one."""
    options, detokenizer = row.settings.options, _detokenizer(row, len(row.completion) - 1)
    searched = len(detokenizer.text)
    detokenizer.update(row.completion, len(row.completion))
    if len(row.completion) <= options.min_new_tokens:
        return
    cuts, turn_start = [], row.turn_text_start or 0
    for stop in options.stop_strings or ():
        start = detokenizer.text.find(stop, max(turn_start, searched - len(stop) + 1))
        if start >= 0:
            cuts.append(start + len(stop) if options.include_stop_string else start)
    if cuts:
        row.text, row.cut_text = detokenizer.text[: min(cuts)], detokenizer.whole_text[min(cuts) :]
