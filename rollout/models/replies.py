"""The tokens that a chat template puts between two turns of the policy, around a reply.

Rendering the whole chat again could change tokens that the policy has already sampled. So the reply
is rendered in two stand-in chats that differ only before it, and their common end is taken.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rollout.errors import InputError
from rollout.models.chat import ChatSettings, ToolResults, call_message, plain_messages
from rollout.models.chat_template import one_exchange
from rollout.models.tokenizers import Tokenizer, common_end

_HOW_THE_PROMPT_ENDS = ("continue_final_message", "add_generation_prompt")


def encode_chat_reply(
    tokenizer: Tokenizer, messages: Sequence[Any], turn: list[int], settings: ChatSettings
) -> list[int]:
    """Encode all that the template puts between two turns of the assistant, with ``messages``.

    That starts by closing the first turn, as far as its tokens ``turn`` have not done so.
    """
    kwargs = settings.template_kwargs.items()
    for_replies = {key: value for key, value in kwargs if key not in _HOW_THE_PROMPT_ENDS}
    settings = ChatSettings(for_replies, settings.special_tokens_as_text is not False)
    if isinstance(messages, ToolResults):
        return _encode_tool_results(tokenizer, messages, turn, settings)

    def after(answer: str, replies: Sequence[Any]) -> list[int]:
        return tokenizer.encode_chat([*one_exchange(answer), *replies], settings)

    whole = after("A", messages)
    for index, message in enumerate(plain_messages(messages)):
        if isinstance(message.get("content"), str):
            changed = {**message, "content": message["content"] + "Z"}
            if after("A", [*messages[:index], changed, *messages[index + 1 :]]) == whole:
                raise InputError(f"the chat template leaves out the role {message['role']!r}")
    # Two chats that differ only in the answer end alike from just after that answer.
    ids = common_end(whole, after("Z", messages))
    if written := _already_written(tokenizer, ids, turn):
        return ids[written:]
    # GPT-OSS ends its last message with one token, and its template all others with another.
    question = [{"role": "user", "content": "A"}], [{"role": "user", "content": "Z"}]
    closing = common_end(*(tokenizer.encode_chat(chat, settings) for chat in question))[:1]
    ends_any_message = ids[:1] == closing and tokenizer.ids_without_text.issuperset(closing)
    return ids[1:] if ends_any_message and turn[-1] in tokenizer.ends_of_calls else ids


def _encode_tool_results(
    tokenizer: Tokenizer, results: ToolResults, turn: list[int], settings: ChatSettings
) -> list[int]:
    """Some templates render a result only after a call, so a stand-in call precedes them."""
    settings = replace(settings, special_tokens_as_text=True)

    def after_call_with(text: str) -> list[int]:
        call = call_message(results[-1]["name"], {"text": text})
        return tokenizer.encode_chat([{"role": "user", "content": "?"}, call, *results], settings)

    first, second = after_call_with("A"), after_call_with("Z")
    if first == second:  # the template does not write calls, and a tool_parser reads them
        return encode_chat_reply(tokenizer, list(results), turn, settings)
    ids = common_end(first, second)
    ends = tokenizer.ends_of_calls | ({turn[-1]} & tokenizer.ids_without_text)
    end_of_call = next((index for index, token in enumerate(ids) if token in ends), None)
    # Gemma 4 follows a call's closing marker with the result, and may end its turn instead.
    last_marks = [x for x in turn[-2:] if x in tokenizer.ids_without_text and x in ids]
    if end_of_call is None and last_marks:
        return ids[ids.index(last_marks[0]) + 1 :]
    if end_of_call is None:
        raise InputError("the chat template does not end a tool call with a special token")
    ids = ids[end_of_call:]
    return ids[_already_written(tokenizer, ids, turn) :]


def _already_written(tokenizer: Tokenizer, framing: list[int], turn: list[int]) -> int:
    """How many of the first tokens of ``framing`` the policy wrote at the end of ``turn``."""
    for count in range(min(len(framing), len(turn)), 0, -1):
        if framing[:count] == turn[-count:]:
            return count
    # Llama 3 ends a tool call with a token of its own.
    ends = {*tokenizer.end_ids, tokenizer.special_ids.get("<|eom_id|>")}
    for index, token in enumerate(framing):  # some templates have a space before their end
        if token == turn[-1] or {token, turn[-1]} <= ends:
            return index + 1
        if not tokenizer.decode([token]).isspace():
            break
    return 0
