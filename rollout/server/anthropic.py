"""Anthropic's messages."""

import json
import secrets
from collections.abc import Iterator, Sequence

from rollout.models.chat import Message, plain_content, text_part
from rollout.server.call import Answer, Call, Fields, Json, Piece, Protocol, Refusal, tool_call

_HARMLESS = "cache_control inference_geo metadata service_tier speed user_profile_id workspace_id"
_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
_BLOCKS = {"content": "text", "reasoning": "thinking"}  # each type is also its text's field


class Messages(Protocol):
    def __init__(self, body: Fields) -> None:
        super().__init__(body)
        choice, output, tools = body.object("tool_choice"), body.object("output_config"), []
        for tool in body.objects("tools"):
            tool.choice("type", "custom", default="custom")
            tools.append(tool.tool("input_schema"))
        kwargs = output.effort("effort")
        modes = "enabled", "adaptive", "disabled"
        if thinking := body.object("thinking").choice("type", *modes, default=None):
            kwargs["enable_thinking"] = thinking != "disabled"
        system = body.text("system", "text", between="\n")
        messages = [x for message in body.objects("messages") for x in _messages(message)]
        kind = choice.choice("type", *_CHOICES, default="auto")
        self.call = Call(
            messages=[{"role": "system", "content": system}] * bool(system) + messages,
            tools=tools,
            tool_choice=_CHOICES[kind],
            tool_name=choice.get("name", str) if kind == "tool" else None,
            is_one_call=choice.get("disable_parallel_tool_use", bool, default=False),
            json_schema=output.object("format").get("schema", dict, default=None),
            max_tokens=body.count("max_tokens"),
            stop=body.strings("stop_sequences"),
            continues=True,
            template_kwargs=kwargs,
            sampling=body.given(temperature=float, top_p=float, top_k=int),
        )
        self._head: Json = {"id": f"msg_{secrets.token_hex(12)}", "type": "message"}
        self._head |= {"role": "assistant", "model": self.model}
        output.refuse_the_rest()
        body.refuse_the_rest(_HARMLESS)
        self._blocks: list[Json] = []

    def start(self, prompt_tokens: int) -> list[Json]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None}
        return [{"type": "message_start", "message": message | {"usage": usage}}]

    def add(self, piece: Piece) -> list[Json]:
        if piece.kind == "call":
            block = {"type": "tool_use", "id": piece.id, "name": piece.name, "input": {}}
            events = self._begin(block)
            self._blocks[-1]["input"] = json.loads(piece.text)
            delta = {"type": "input_json_delta", "partial_json": piece.text}
        else:
            kind, events = _BLOCKS[piece.kind], []
            if not self._blocks or self._blocks[-1]["type"] != kind:
                signature = {"signature": ""} if kind == "thinking" else {}
                events = self._begin({"type": kind, kind: "", **signature})
            self._blocks[-1][kind] += piece.text
            delta = {"type": f"{kind}_delta", kind: piece.text}
        index = len(self._blocks) - 1
        return [*events, {"type": "content_block_delta", "index": index, "delta": delta}]

    def finish(self, answers: Sequence[Answer]) -> tuple[list[Json], Json]:
        (answer,) = answers
        is_cut = answer.stop_string is not None and answer.ending == "stop"
        reason = "stop_sequence" if is_cut else _STOP_REASONS[answer.ending]
        ending = {"stop_reason": reason, "stop_sequence": answer.stop_string if is_cut else None}
        usage = {"input_tokens": answer.prompt_tokens, "output_tokens": answer.tokens}
        events = [*self._close(), {"type": "message_delta", "delta": ending, "usage": usage}]
        response = {**self._head, "content": self._blocks, **ending, "usage": usage}
        return [*events, {"type": "message_stop"}], response

    @staticmethod
    def error(refusal: Refusal) -> Json:
        usual = "invalid_request_error" if refusal.status < 500 else "api_error"
        details = {"type": _ERRORS.get(refusal.status, usual), "message": str(refusal)}
        return {"type": "error", "error": details}

    def _begin(self, block: Json) -> list[Json]:
        start = {"type": "content_block_start", "index": len(self._blocks), "content_block": block}
        events = [*self._close(), start]
        self._blocks.append(dict(block))
        return events

    def _close(self) -> list[Json]:
        return [{"type": "content_block_stop", "index": len(self._blocks) - 1}] * bool(self._blocks)


def _messages(fields: Fields) -> Iterator[Message]:
    """A tool's result is a block of the user's here, and a message of its own for the template."""
    role = fields.choice("role", "user", "assistant", "system")
    blocks = fields.objects("content", "text")
    kinds = ["thinking", "tool_use"] if role == "assistant" else ["tool_result", "image"]
    message: Message = {"role": role}
    parts, has_results = list[Json](), False
    for block in blocks:
        kind = block.choice("type", "text", *kinds, default="text")
        if kind == "tool_result":
            text, has_results = block.content("content", "text", image_type="image"), True
            yield {"role": "tool", "content": text, "tool_call_id": block.get("tool_use_id", str)}
        elif kind == "tool_use":
            call = tool_call(block.get("id", str), block.get("name", str), block.get("input", dict))
            message.setdefault("tool_calls", []).append(call)
        elif kind == "thinking":
            so_far = message.get("reasoning_content", "")
            message["reasoning_content"] = so_far + block.get(kind, str)
        else:
            parts.append(block.image() if kind == "image" else text_part(block.get(kind, str)))
    message["content"] = plain_content(parts)
    if message["content"] or not has_results:
        yield message
