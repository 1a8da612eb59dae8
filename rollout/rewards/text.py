"""The two forms in which a reward gets prompts and completions."""

from typing import Any

Text = str | list[dict[str, Any]]  # plain text, or chat messages


def as_messages(text: Text, role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def as_plain_text(text: Text) -> str:
    if isinstance(text, str):
        return text
    return "\n".join(message.get("content", "") for message in text)
