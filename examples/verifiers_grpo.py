"""GRPO on a verifiers environment. Its own harness calls the policy, and its own rubric rewards.

pip install verifiers uv
python examples/verifiers_grpo.py
"""

import os
import secrets

import verifiers.v1 as vf

import rollout


class Word(vf.TaskData):
    word: str


class SayIt(vf.Task[Word]):
    @vf.reward(weight=1.0)
    async def is_short(self, trace: vf.Trace) -> float:
        """The share of the reply that is the word."""
        reply = trace.last_reply.lower()
        return len(self.data.word) * (self.data.word in reply) / max(len(reply), 1)


class Words(vf.Taskset[SayIt, vf.TasksetConfig]):
    def load(self):
        for word in ["apple", "river", "stone", "cloud", "tiger", "piano", "lemon", "glass"]:
            yield SayIt(
                Word(prompt=f"Reply with the one word {word}.", word=word), self.config.task
            )


TASKS = list(Words(vf.TasksetConfig()))  # or the tasks of any other environment


async def agent(episode, number):
    variable = f"EPISODE_KEY_{secrets.token_hex(8)}"  # verifiers reads a key from the environment
    os.environ[variable] = episode.api_key
    config = vf.AgentConfig(
        model="policy",
        client=vf.EvalClientConfig(base_url=episode.base_url, api_key_var=variable),
        harness={"id": "null"},  # a plain loop of chat and tools
        runtime=vf.SubprocessConfig(),  # use a container if it runs the policy's code
    )
    try:
        trace = await vf.Agent(config).run(TASKS[number])
    finally:
        del os.environ[variable]
    if trace.has_error:
        raise RuntimeError(trace.last_error)
    return trace.reward


def main(**keys):
    defaults = {"policy_model": "HuggingFaceTB/SmolLM2-135M-Instruct", "optimizer": {"lr": 2e-5}}
    defaults |= {"max_steps": 8, "batch_size": 2, "n": 8, "max_generated_tokens": 16}
    rows = [{"number": number} for number in range(len(TASKS))]
    return rollout.fit("grpo", agent=agent, dataset=rows, **defaults | keys)


if __name__ == "__main__":
    main()
