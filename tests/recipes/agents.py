"""Agents for runs on a tiny model."""

import asyncio
import time

import openai

GO_ON = {"role": "user", "content": "Go on."}


def ask(client, messages, **fields):
    return client.chat.completions.create(model="policy", messages=messages, **fields)


def connect(episode, kind=openai.OpenAI):
    return kind(base_url=episode.base_url, api_key=episode.api_key)


def talk(episode, prompt, calls=3):
    """It goes on, or starts afresh, as the answer's length says. That also gives its reward."""
    messages, total = [{"role": "user", "content": prompt}], 0
    with connect(episode) as client:
        for number in range(calls):
            reply = ask(client, messages)
            text = reply.choices[0].message.content
            total += sum(text.encode())
            messages = [*messages, reply.choices[0].message, GO_ON]
            if len(text) % 2:
                messages = [{"role": "user", "content": f"Part {number}"}]
    return total % 5


def look(episode, messages, shown):
    """After its first answer, it shows a picture, or starts afresh without any."""
    with connect(episode) as client:
        answer = ask(client, messages).choices[0].message
        ask(client, [GO_ON] if len(answer.content) % 2 else [*messages, answer, shown])


async def talk_later(episode, prompt):
    async with connect(episode, openai.AsyncOpenAI) as client:
        reply = await ask(client, [{"role": "user", "content": prompt}])
    return {"length": len(reply.choices[0].message.content)}


def by_result(results):
    return [result["length"] for result in results]


async def troubled(episode, prompt, trouble):
    """Of a prompt's episodes, those whose first answer is odd get into the row's trouble."""
    with connect(episode) as client:
        messages = [{"role": "user", "content": prompt}]
        if sum(ask(client, messages).choices[0].message.content.encode()) % 2 == 0:
            return -1 - len(ask(client, messages).choices[0].message.content) / 10
        if trouble == "raises":
            raise OSError(f"it has lost {episode.api_key}")
        while trouble == "calls for ever":
            ask(client, messages)
        while trouble == "blocks":
            time.sleep(0.01)
        if trouble == "waits":
            await asyncio.sleep(1e6)
    return float("nan")
