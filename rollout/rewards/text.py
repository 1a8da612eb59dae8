"""The two forms in which a reward gets prompts and completions."""

from typing import Any

from rollout.models.chat import Message, ends_in_answer

Text = str | list[dict[str, Any]]  # plain text, or chat messages


def as_messages(text: Text, role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def joined(prompt: list[Message], completion: list[Message]) -> list[Message]:
    """The whole chat. An answer that the prompt starts and the completion ends is one message."""
    if not ends_in_answer(prompt):
        return prompt + completion
    answer = prompt[-1] | {"content": prompt[-1]["content"] + completion[0]["content"]}
    return [*prompt[:-1], answer, *completion[1:]]


def as_plain_text(text: Text) -> str:
    if isinstance(text, str):
        return text
    return "\n".join(str(message.get("content", "")) for message in text)
