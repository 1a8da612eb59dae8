"""OpenAI's chat completions, and the fields that its Responses share with them."""

import json
import secrets
import time
from collections.abc import Callable, Sequence
from functools import partial

from rollout.models.chat import Message
from rollout.server.call import Answer, Call, Fields, Json, Piece, Protocol, tool_call

MOST_CHOICES = 128
HARMLESS = """metadata prompt_cache_key prompt_cache_options prompt_cache_retention
safety_identifier service_tier store stream_options user"""
_NEUTRAL: Json = {"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}}
_NEUTRAL |= {"logprobs": False, "top_logprobs": 0, "modalities": ["text"], "verbosity": "medium"}
_DONE: Json = {}  # the last event, which is no JSON


class ChatCompletions(Protocol):
    def __init__(self, body: Fields) -> None:
        super().__init__(body)
        form, kwargs = body.object("response_format"), body.object("chat_template_kwargs")
        effort = body.effort("reasoning_effort")
        self.call = call = Call(
            messages=list(map(_message, body.objects("messages"))),
            json_schema=output_schema(form, form.object("json_schema")),
            max_tokens=body.count("max_completion_tokens", default=body.count("max_tokens")),
            stop=body.strings("stop"),
            n=body.count("n", MOST_CHOICES, default=1),
            template_kwargs=effort | kwargs.given(enable_thinking=bool, reasoning_effort=str),
            sampling=body.given(temperature=float, top_p=float, seed=int),
        )
        read_tools(call, body, _function_of)
        self._has_usage = body.object("stream_options").get("include_usage", bool, default=False)
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head["model"] = self.model
        kwargs.refuse_the_rest()
        body.refuse_the_rest(HARMLESS + " prediction", _NEUTRAL)
        self._messages: list[Json] = [{"role": "assistant", "content": ""} for _ in range(call.n)]

    def start(self, prompt_tokens: int) -> list[Json]:
        return [self._chunk(index, dict(x)) for index, x in enumerate(self._messages)]

    def add(self, piece: Piece) -> list[Json]:
        message = self._messages[piece.choice]
        if piece.kind == "call":
            call = tool_call(piece.id, piece.name, piece.text)
            calls = message.setdefault("tool_calls", [])
            calls.append(call)
            return [self._chunk(piece.choice, {"tool_calls": [{"index": len(calls) - 1, **call}]})]
        key = "content" if piece.kind == "content" else "reasoning_content"
        message[key] = message.get(key, "") + piece.text
        return [self._chunk(piece.choice, {key: piece.text})]

    def finish(self, answers: Sequence[Answer]) -> tuple[list[Json], Json]:
        events, choices, first = [], [], answers[0]
        for index, (message, answer) in enumerate(zip(self._messages, answers, strict=True)):
            if "tool_calls" in message:
                message["content"] = message["content"] or None
            events.append(self._chunk(index, {}, answer.ending))
            choices.append({"index": index, "message": message, "finish_reason": answer.ending})
        tokens, thought = sum(x.tokens for x in answers), sum(x.reasoning_tokens for x in answers)
        usage = {
            "prompt_tokens": first.prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": first.prompt_tokens + tokens,
            "prompt_tokens_details": {"cached_tokens": first.row.reused},
            "completion_tokens_details": {"reasoning_tokens": thought},
        }
        if self._has_usage:
            events.append(self._chunk(0, {}) | {"choices": [], "usage": usage})
        response = {**self._head, "object": "chat.completion", "choices": choices, "usage": usage}
        return [*events, _DONE], response

    def frame(self, event: Json) -> str:
        return f"data: {'[DONE]' if event is _DONE else json.dumps(event)}\n\n"

    def _chunk(self, index: int, delta: Json, ending: str | None = None) -> Json:
        choice = {"index": index, "delta": delta, "finish_reason": ending}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}


def read_tools(call: Call, body: Fields, function_of: Callable[[Fields], Fields]) -> None:
    """Fill in the call's fields on tools. ``function_of`` finds that of a tool, or of a choice."""
    call.tools = [function_of(tool).tool() for tool in body.objects("tools")]
    call.is_one_call = not body.get("parallel_tool_calls", bool, default=True)
    if body.is_text("tool_choice"):
        call.tool_choice = body.choice("tool_choice", "auto", "none", "required")
    elif choice := body.get("tool_choice", dict, default=None):
        function = function_of(Fields(choice, "tool_choice"))
        call.tool_choice, call.tool_name = "required", function.get("name", str)


def output_schema(form: Fields, details: Fields) -> Json | None:
    """Of the format of a response. ``details`` has any schema."""
    kind = form.choice("type", "text", "json_object", "json_schema", default="text")
    if kind == "json_schema":
        return details.get("schema", dict)
    return {"type": "object"} if kind == "json_object" else None


def _function_of(holder: Fields) -> Fields:
    holder.choice("type", "function", default="function")
    return holder.object("function")


def _message(fields: Fields) -> Message:
    fields.refuse("audio", "function_call")
    role = fields.choice("role", "system", "developer", "user", "assistant", "tool")
    read = fields.text if role == "assistant" else partial(fields.content, image_type="image_url")
    message: Message = {"role": role, "content": read("content", "text")}
    message |= fields.given(name=str, tool_call_id=str, reasoning_content=str)
    if reasoning := fields.get("reasoning", str, default=""):
        message["reasoning_content"] = reasoning
    for call in fields.objects("tool_calls"):
        function = _function_of(call)
        named = call.get("id", str, default=""), function.get("name", str)
        arguments = function.get("arguments", str, dict, default="{}")
        message.setdefault("tool_calls", []).append(tool_call(*named, arguments))
    return message
