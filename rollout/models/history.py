"""The prompt for a chat that holds turns of the policy. Agents and environments share this rule.

The policy sees what a server would show it: the messages, as the chat template renders them. Where
that text has a turn as it was sampled, the sampled ids stand for it, as encoding the text again may
give others. A prompt that starts with all the ids of an earlier turn continues that turn's row.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from rollout.models.chat import ChatSettings, Message, plain_messages, text_of
from rollout.models.images import ImageToken
from rollout.models.parsing import Parsed, TurnParser
from rollout.models.tokenizers import Tokenizer

_MARK = "\ud800"  # no decoded text holds half a surrogate pair


class Rendered(NamedTuple):
    """A prompt, with what it takes to know its text again."""

    ids: list[int]
    length: int  # of its text
    digest: int  # the hash of that, with its marks
    started: str  # what it has of the assistant's message, such as the opening of its thinking


class Written(NamedTuple):
    """A turn that the policy has sampled, or the first tokens of one."""

    prompt: Rendered
    ids: Sequence[int]
    text: str
    # Unless it has its end token, it may be just the start of another text. It then counts only
    # in a chat in which the assistant has one of these contents.
    contents: tuple[str, ...] | None


@dataclass(frozen=True)
class Chat:
    """A conversation with an environment, up to the turn that the policy is writing."""

    messages: list[Message]
    prompt: Rendered | None = None  # of that turn, once there has been a reply
    turns: tuple[Written, ...] = ()
    has_control_text: bool = False  # whether a reply holds the name of a control token


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, tool_parser: Callable[[str], Any] | None = None):
        self.tokenizer = tokenizer
        self.parser = TurnParser(tokenizer, tool_parser=tool_parser, as_a_server=True)
        unnamed = {index: f"<{index}>" for index in tokenizer.ids_without_text}
        self._marks = unnamed | tokenizer.mark_names
        self._header_ids = tokenizer.encode_continuation(self.parser.header)
        self._header = self._text(self._header_ids).marked

    def prompt(
        self, messages: Sequence[Message], ids: Sequence[int], turns: Sequence[Written]
    ) -> Rendered:
        """``ids`` are the template's own for ``messages``. ``turns`` are the policy's so far."""
        text, own = self._text(ids), (x for x in messages if x["role"] == "assistant")
        said = {str(message.get("content", "")).strip() for message in own}
        turns = [x for x in turns if x.contents is None or said.intersection(x.contents)]
        prompt, place = list[int](), 0
        for turn in sorted(turns, key=lambda x: -x.prompt.length - len(x.text)):
            _, length, digest, _ = turn.prompt
            if text.plain.startswith(turn.text, length) and hash(text.marked[:length]) == digest:
                prompt, place = [*turn.prompt.ids, *turn.ids], length + len(turn.text)
                break
        # After the history has changed, a turn may still stand behind an assistant's header.
        ends = [x.end() for x in re.finditer(re.escape(self._header or _MARK * 2), text.marked)]
        for start in ends:
            places = ((at, x) for x in turns for at in {start, start + len(x.prompt.started)})
            found = [(at, x) for at, x in places if at >= place and _stands(x, text, start, at)]
            if found:
                at, turn = max(found, key=lambda pair: pair[0] + len(pair[1].text))
                prompt.extend([*self._ids(text, place, at), *turn.ids])
                place = at + len(turn.text)
        prompt.extend(self._ids(text, place, len(text.plain)))
        started = text.plain[ends[-1] :] if ends else ""
        return Rendered(prompt, len(text.plain), hash(text.marked), started)

    def written(self, prompt: Rendered, ids: list[int], content: str, cut: str) -> list[Written]:
        """The forms in which a turn may come back. ``cut`` is what a stop string took off it."""
        whole, has_end = self._text(ids).plain, ids[-1] in self.tokenizer.ids_without_text
        contents = content.strip(), (content + cut).strip()
        forms = [Written(prompt, ids, whole, None if has_end else contents)]
        # A template may end a message with another token, and an answer lacks its stop string.
        shorter = ids[: len(ids) - has_end]
        while shorter and cut and len(self._text(shorter).plain) > len(whole) - len(cut):
            shorter = shorter[:-1]
        if 0 < len(shorter) < len(ids):
            forms.append(Written(prompt, shorter, self._text(shorter).plain, contents))
        return forms

    def after_turn(
        self, chat: Chat, ids: list[int], turn: Parsed, reply: list[Message], settings: ChatSettings
    ) -> Chat:
        """The chat with a turn and its reply. ``settings`` are those of its first prompt."""
        encode, messages = self.tokenizer.encode_chat, plain_messages(chat.messages)
        prompt = chat.prompt or self.prompt(messages, encode(messages, settings), ())
        if chat.prompt is None and settings.continues(messages):  # the two are read as one message
            start = messages.pop()
            started = self.tokenizer.encode_continuation(prompt.started or text_of(start))
            turn = self.parser.read([*started, *ids], self._header_ids, settings.tools)
        turns = (*chat.turns, *self.written(prompt, ids, turn.content, ""))
        messages += [turn.message(), *plain_messages(reply)]
        is_risky = chat.has_control_text or bool(self.tokenizer.control_token_in(repr(reply)))
        settings = settings.closing_the_last(opens=True)
        if is_risky and (settings.special_tokens_as_text is None or reply[0]["role"] == "tool"):
            settings = replace(settings, special_tokens_as_text=True)
        prompt = self.prompt(messages, encode(messages, settings), turns)
        return Chat(messages, prompt, turns, is_risky)

    def _text(self, ids: Sequence[int]) -> "_Text":
        runs: list[tuple[list[int], str, str]] = []
        for kind, run in groupby(ids, lambda x: x if type(x) is ImageToken else x in self._marks):
            if isinstance(kind, ImageToken):  # so a history with another image is another text
                name = f"<{kind.image.file.digest}>"
                runs.append((list(run), name, _MARK + name[1:]))
            elif kind:
                runs += [([x], self._marks[x], _MARK + self._marks[x][1:]) for x in run]
            else:
                plain = self.tokenizer.decode_continuation(tokens := list(run))
                runs.append((tokens, plain, plain))
        starts = list(accumulate((len(run[1]) for run in runs), initial=0))
        plain, marked = "".join(run[1] for run in runs), "".join(run[2] for run in runs)
        return _Text(plain, marked, [run[0] for run in runs], starts)

    def _ids(self, text: "_Text", start: int, end: int) -> list[int]:
        """Those of a part of the text. Only a run that it cuts is encoded again, and as text."""
        ids = []
        for run, first, last in zip(text.runs, text.starts, text.starts[1:], strict=False):
            if start <= first and last <= end:
                ids += run
            elif part := text.plain[max(start, first) : min(end, last)]:
                broken = self.tokenizer.any_mark.sub(lambda x: x[0][0] + _MARK + x[0][1:], part)
                for piece in broken.split(_MARK):
                    ids += self.tokenizer.encode_continuation(piece)
        return ids


class _Text(NamedTuple):
    """Some ids as text, in runs that are each one mark or all the tokens between two."""

    plain: str
    marked: str  # the same, but a mark that is a token starts with ``_MARK``
    runs: list[list[int]]
    starts: list[int]


def _stands(turn: Written, text: _Text, header_end: int, place: int) -> bool:
    is_started = place == header_end or text.plain.startswith(turn.prompt.started, header_end)
    return is_started and text.plain.startswith(turn.text, place)
