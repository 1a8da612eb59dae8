"""openai-agents and mini-swe-agent, unchanged, against a scripted policy."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests import templates, tiny
from tests.server.serving import ANSWER, THOUGHT, assert_exact, serving, turns_of

pytestmark = pytest.mark.agents
BIN = Path(__file__).parents[2] / ".venv-agents/bin"
# Nothing may leave loopback.
QUIET = {"OPENAI_AGENTS_DISABLE_TRACING": "true", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
QUIET |= {"MSWEA_CONFIGURED": "true", "MSWEA_COST_TRACKING": "ignore_errors"}
WITH_OPENAI_AGENTS = """
import asyncio, sys
from agents import Agent, Runner, function_tool

@function_tool
def add(a: int, b: int) -> int:
    \"""Adds.\"""
    print("adding", a, b)
    return a + b

async def main():
    agent = Agent(name="Adder", instructions="Use the tool.", tools=[add], model="policy")
    if sys.argv[1] == "whole":
        result = await Runner.run(agent, "What is 2 + 3?")
    else:
        result = Runner.run_streamed(agent, "What is 2 + 3?")
        async for _ in result.stream_events():
            pass
    print(result.final_output)

asyncio.run(main())
"""


def run(episode, folder, *command):
    env = os.environ | QUIET | episode.env | {"MSWEA_GLOBAL_CONFIG_DIR": str(folder)}
    return subprocess.run(
        command,
        env=env,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=120,
        stdin=subprocess.DEVNULL,
    )


@pytest.mark.parametrize("mode", ["whole", "streamed"])
def test_openai_agents_finishes_a_task(tmp_path, mode):
    with serving() as server:
        ended = run(
            episode := server.episode(), tmp_path, BIN / "python", "-c", WITH_OPENAI_AGENTS, mode
        )
        out = server.take([episode])
    assert ended.stdout == f"adding 2 3\n{ANSWER}\n", ended.stderr
    assert len(list(turns_of(out))) == 2
    assert_exact(server.model, out)


def in_a_shell(prompt):
    command = (
        "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
        if "<returncode>" in prompt or '"returncode"' in prompt
        else "echo 5 > sum.txt"
    )
    call = json.dumps({"name": "bash", "arguments": {"command": command}})
    return f"{THOUGHT}<tool_call>\n{call}\n</tool_call><|im_end|>"


def mini(server, folder, provider):
    episode = server.episode()
    options = [
        "--task",
        "Write 2 + 3 to sum.txt",
        "--yolo",
        "--exit-immediately",
        "--output",
        "log.json",
    ]
    ended = run(episode, folder, BIN / "mini", "--model", f"{provider}/policy", *options)
    return (
        json.loads((folder / "log.json").read_text())["info"]["exit_status"],
        ended,
        server.take([episode]),
    )


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
@pytest.mark.parametrize(("calls", "status"), [(9, "Submitted"), (1, "ContextWindowExceededError")])
def test_mini_swe_agent_finishes_a_task_or_stops_at_a_limit(tmp_path, provider, calls, status):
    model = tiny.llama(vocab=len(templates.tokenizer_for("qwen3")), context=2**14)
    with serving(turn_after=in_a_shell, model=model, max_turns=calls) as server:
        found, ended, out = mini(server, tmp_path, provider)
    assert found == status, ended.stdout + ended.stderr
    assert (tmp_path / "sum.txt").read_text() == "5\n"
    assert len(list(turns_of(out))) == min(calls, 2)
    assert_exact(model, out)


def test_the_example_trains_on_a_verifiers_environment(tmp_path):
    root = Path(__file__).parents[2]
    keys = f"max_steps=2, n=4, output_dir={str(tmp_path)!r}"
    code = f"from examples.verifiers_grpo import main; main({keys})"
    own = root / ".venv-verifiers/bin"
    env = os.environ | {"PATH": f"{own}:{os.environ['PATH']}"}
    subprocess.run([own / "python", "-c", code], cwd=root, env=env, check=True, timeout=900)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(row["agent_errors"], row["turns"]) for row in rows] == [(0, 1)] * 2
    assert any(row["grad_norm"] for row in rows)
