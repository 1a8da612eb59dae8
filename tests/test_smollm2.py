"""The real model, downloaded by name."""

import pytest
import torch

import rollout
from rollout import hub
from tests import oracle, tiny

pytestmark = pytest.mark.usefixtures("two_threads")
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    [{"role": "user", "content": text}]
    for text in (
        "What is the capital of France?",
        "List three kinds of fruit, and say which is best.",
    )
]


@pytest.fixture(scope="module")
def reference():
    try:
        return hub.transformers_model(NAME)
    except ValueError:
        if torch.cuda.is_available():  # GPU machines are often cut off from the hub
            pytest.skip(f"{NAME} cannot be downloaded")
        raise


def test_the_real_model_matches_the_oracle(reference, library, layout):
    if library == "torchtune":
        pytest.importorskip("torchtune")
    model = hub.torchtune_model(NAME) if library == "torchtune" else reference
    tokenizer = hub.tokenizer(NAME)
    out = rollout.generate(
        model,
        CHATS,
        tokenizer=tokenizer,
        max_new_tokens=24,
        n=2,
        temperature=0.7,
        seed=0,
        layout=layout,
    )
    prompts = tokenizer.apply_chat_template(CHATS, add_generation_prompt=True)["input_ids"]
    assert tokenizer.pad_token_id in prompts[0]  # it ends each turn, and is no padding there
    oracle.assert_matches(reference, prompts, out)
    with torch.no_grad():
        torch.testing.assert_close(rollout.score(model, out), out.logprobs, atol=2e-4 / 0.7, rtol=0)

    out = rollout.generate(
        model, CHATS[:1], tokenizer=tokenizer, max_new_tokens=24, temperature=0, layout=layout
    )
    assert "Paris" in out.texts[0]
    assert out.finish_reasons == ["stop"]


def test_in_bf16_score_gives_the_samplers_very_bits():
    pytest.importorskip("numba")
    model = tiny.in_dtype(hub.transformers_model(NAME), torch.bfloat16)
    engine = rollout.Engine(model, tokenizer=hub.tokenizer(NAME), batch_invariant=True)
    out = engine.generate(CHATS, max_new_tokens=24, n=3, temperature=0.7, seed=0)
    logprobs = rollout.score(model, out, batch_invariant=True)
    assert logprobs.requires_grad
    assert torch.equal(logprobs, out.logprobs)
    assert not torch.equal(rollout.score(model, out), out.logprobs), "the option must matter"


@pytest.mark.parametrize("stop_strings", [None, ["."]])
def test_a_conversation_decodes_to_the_chat_templates_rendering(reference, stop_strings):
    tokenizer, chats = hub.tokenizer(NAME), [list(chat) for chat in CHATS[:1]]
    replies = [
        [{"role": "user", "content": "And of Spain?"}],
        [{"role": "tool", "content": " 42\n"}, {"role": "user", "content": "And of Italy?"}],
        [],
    ]

    def environment(turn):
        said = tokenizer.decode(turn.tokens, skip_special_tokens=True)
        chats[0] += [{"role": "assistant", "content": said}, *replies[turn.number]]
        return replies[turn.number] or None

    out = rollout.generate(
        reference,
        CHATS[:1],
        tokenizer=tokenizer,
        max_new_tokens=150,
        temperature=0,
        stop_strings=stop_strings,
        environment=environment,
    )
    assert out.finish_reasons == ["stop"]
    closing = "<|im_end|>\n" if stop_strings else "\n"  # no turn follows the last
    rendered = tokenizer.apply_chat_template(chats[0], tokenize=False)
    assert tokenizer.decode(out.tokens[0]) + closing == rendered
    oracle.assert_matches(reference, [out.tokens[0, : out.prompt_length].tolist()], out)
