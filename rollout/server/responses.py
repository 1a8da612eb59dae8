"""OpenAI's Responses. Nothing is stored, so each request holds its whole history."""

import copy
import secrets
import time
from collections.abc import Sequence
from itertools import count
from typing import Any

from rollout.errors import OptionError
from rollout.models.chat import Message
from rollout.server.call import Answer, Call, Fields, Json, Piece, Protocol, tool_call
from rollout.server.chat_completions import HARMLESS, output_schema, read_tools

_TEXT_TYPES = ("input_text", "output_text")
_NEUTRAL = {"background": False, "truncation": "disabled", "top_logprobs": 0}
_PART_TYPES = {"content": "output_text", "reasoning": "reasoning_text"}


class Responses(Protocol):
    def __init__(self, body: Fields) -> None:
        super().__init__(body)
        text, reasoning = body.object("text"), body.object("reasoning")
        form, instructions = text.object("format"), body.get("instructions", str, default=None)
        system = [{"role": "system", "content": instructions}] if instructions else []
        self.call = call = Call(
            messages=system + _messages(body.objects("input", "content")),
            json_schema=output_schema(form, form),
            max_tokens=body.count("max_output_tokens"),
            template_kwargs=reasoning.effort("effort"),
            sampling=body.given(temperature=float, top_p=float),
        )
        read_tools(call, body, _function_of)
        named_choice = call.tool_name and {"type": "function", "name": call.tool_name}
        self._response: Json = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "in_progress",
            "output": [],
            "tools": [{"type": "function", **tool["function"]} for tool in call.tools],
            "tool_choice": named_choice or call.tool_choice,
            "parallel_tool_calls": not call.is_one_call,
        }
        if "message.output_text.logprobs" in body.strings("include"):
            raise OptionError("include", "is not supported")
        text.refuse_the_rest(neutral={"verbosity": "medium"})
        reasoning.refuse_the_rest("summary generate_summary")
        body.refuse_the_rest(HARMLESS, _NEUTRAL)
        self._numbers, self._open = count(), ""  # the kind of the last item, until it is done

    def start(self, prompt_tokens: int) -> list[Json]:
        return [self._event(x, response=self._response) for x in ("created", "in_progress")]

    def add(self, piece: Piece) -> list[Json]:
        events = [] if piece.kind == self._open != "call" else self._close() + self._begin(piece)
        item = self._response["output"][-1]
        if piece.kind == "call":
            item["arguments"] = piece.text
            return [*events, self._of_item("function_call_arguments.delta", delta=piece.text)]
        item["content"][0]["text"] += piece.text
        return [*events, self._of_part(f"{_PART_TYPES[piece.kind]}.delta", delta=piece.text)]

    def finish(self, answers: Sequence[Answer]) -> tuple[list[Json], Json]:
        (answer,), response = answers, self._response
        # A client takes an answer with no message and no call for one that is to go on.
        is_unanswered = self._open in ("", "reasoning")
        events = (self.add(Piece(0, "content", "")) if is_unanswered else []) + self._close()
        response["status"] = "incomplete" if answer.ending == "length" else "completed"
        if answer.ending == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["usage"] = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": answer.row.reused, "cache_write_tokens": 0},
            "output_tokens": answer.tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": answer.prompt_tokens + answer.tokens,
        }
        return [*events, self._event(response["status"], response=response)], response

    def _begin(self, piece: Piece) -> list[Json]:
        item: Json = {"id": f"item_{secrets.token_hex(12)}", "status": "in_progress"}
        self._response["output"].append(item)
        self._open = piece.kind
        if piece.kind == "call":
            item.update(type="function_call", call_id=piece.id, name=piece.name, arguments="")
            return [self._of_item("output_item.added", item=item)]
        part: Json = {"type": _PART_TYPES[piece.kind], "text": ""}
        if piece.kind == "content":
            item |= {"type": "message", "role": "assistant", "content": []}
            part["annotations"] = []
        else:
            item |= {"type": "reasoning", "summary": [], "content": []}
        added = self._of_item("output_item.added", item=item)
        item["content"].append(part)
        return [added, self._of_part("content_part.added", part=part)]

    def _close(self) -> list[Json]:
        if not self._open:
            return []
        item, self._open = self._response["output"][-1], ""
        item["status"] = "completed"
        if item["type"] == "function_call":
            whole = {"name": item["name"], "arguments": item["arguments"]}
            events = [self._of_item("function_call_arguments.done", **whole)]
        else:
            (part,) = item["content"]
            events = [self._of_part(f"{part['type']}.done", text=part["text"])]
            events.append(self._of_part("content_part.done", part=part))
        return [*events, self._of_item("output_item.done", item=item)]

    def _of_part(self, kind: str, **values: Any) -> Json:
        more: Json = {"logprobs": []} if kind.startswith("output_text") else {}
        return self._of_item(kind, content_index=0, **values, **more)

    def _of_item(self, kind: str, **values: Any) -> Json:
        output = self._response["output"]
        return self._event(kind, output_index=len(output) - 1, item_id=output[-1]["id"], **values)

    def _event(self, kind: str, **values: Any) -> Json:
        number = next(self._numbers)
        return {"type": f"response.{kind}", "sequence_number": number, **copy.deepcopy(values)}


def _function_of(holder: Fields) -> Fields:
    holder.choice("type", "function")
    return holder


def _messages(items: Sequence[Fields]) -> list[Message]:
    """An answer's reasoning, text and calls are items of their own, and become one message."""
    messages: list[Message] = []

    def answer(*kept_apart: str) -> Message:
        last = messages[-1] if messages else {"role": ""}
        if last["role"] != "assistant" or any(map(last.get, kept_apart)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        kinds = "message", "reasoning", "function_call", "function_call_output"
        kind = item.choice("type", *kinds, default="message")
        if kind == "reasoning":
            text = item.text("content", "reasoning_text") or item.text("summary", "summary_text")
            answer("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
        elif kind == "function_call":
            call = tool_call(*(item.get(name, str) for name in ("call_id", "name", "arguments")))
            answer().setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            output, call_id = _content(item, "output"), item.get("call_id", str)
            messages.append({"role": "tool", "content": output, "tool_call_id": call_id})
        else:
            role = item.choice("role", "system", "developer", "user", "assistant", default="user")
            if role == "assistant":
                answer("content", "tool_calls")["content"] = item.text("content", *_TEXT_TYPES)
            else:
                messages.append({"role": role, "content": _content(item, "content")})
    return messages


def _content(item: Fields, name: str) -> str | list[Json]:
    return item.content(name, *_TEXT_TYPES, image_type="input_image")
