import pickle
from pathlib import Path

import pytest
import torch

import rollout
from rollout import Rollouts
from tests import oracle, tiny


def test_masks_and_positions_of_a_ragged_batch(llama):
    out = rollout.generate(llama, tiny.prompts(4, 2, 1), max_new_tokens=[1, 2, 1])
    rows = [
        " ".join("".join(map(str, r[:4])) for r in m[:4]) for m in out.causal_mask().int().tolist()
    ]
    assert rows == ["1000 1100 1110 1111", "1000 0100 0010 0011", "1000 0100 0010 0001"]
    assert out.causal_mask()[0, 5].int().tolist() == [0, 0, 0, 0, 0, 1]
    assert out.position_ids.tolist() == [[0, 1, 2, 3, 4, 0], [0, 0, 0, 1, 2, 3], [0, 0, 0, 0, 1, 0]]
    assert out.prompt_length == 4
    assert torch.equal(out.responses, out.tokens[:, 4:])


def test_the_trainers_padded_forward_gives_a_ratio_of_one(model, library):
    out = rollout.generate(model, tiny.prompts(9, 2, 5), max_new_tokens=[3, 8, 5], temperature=0.7)
    if library == "torchtune":
        logits = model(out.tokens, mask=out.causal_mask(), input_pos=out.position_ids)
    else:
        inputs = {"attention_mask": out.attention_mask, "position_ids": out.position_ids}
        logits = model(out.tokens, **inputs).logits
    scores = (logits[:, out.prompt_length - 1 : -1] / 0.7).log_softmax(-1)
    ratio = (scores.gather(2, out.responses[..., None])[..., 0] - out.logprobs).exp()
    assert (ratio[out.response_mask] - 1).abs().max() < 2e-4


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (2, [2]),
        (-1, [3]),
        (slice(1, 3), [1, 2]),
        ([3, 0, 3], [3, 0, 3]),
        (torch.tensor([1, 0]), [1, 0]),
        (torch.tensor([True, False, False, True]), [0, 3]),
        ([], []),
    ],
)
def test_selected_rows_keep_their_widths(tokenizer, index, rows):
    model = tiny.llama(vocab=tiny.BYTE_VOCAB)
    options = {"max_new_tokens": [5, 2], "n": 2, "return_logits": True, "tokenizer": tokenizer}
    out = rollout.generate(model, ["a", "longer"], **options)
    part = out[index]
    assert part.prompt_length == out.prompt_length
    for name, value in vars(out).items():
        if isinstance(value, torch.Tensor):
            assert torch.equal(getattr(part, name), value[rows]), name
        elif isinstance(value, list):
            assert getattr(part, name) == [value[i] for i in rows], name


def test_cat_joins_any_widths_and_keeps_groups_apart(llama):
    prompts = tiny.prompts(2, 3, 9)
    options = {"n": 2, "temperature": 0.8, "return_logits": True}
    a = rollout.generate(llama, prompts[:2], max_new_tokens=7, pad_id=5, **options)
    b = rollout.generate(llama, prompts[2:], max_new_tokens=2, pad_id=6, **options)
    out = Rollouts.cat([a, rollout.generate(llama, [], max_new_tokens=1, **options), b])
    oracle.assert_matches(llama, prompts, out)
    assert out.logits.shape == (6, 7, tiny.VOCAB)
    assert (out.tokens[~out.attention_mask] == 5).all()
    assert out.position_ids[0].tolist() == [0] * 7 + list(range(9))
    assert out.stats.generated == 32
    torch.testing.assert_close(rollout.score(llama, out), out.logprobs, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("other", "message"),
    [({"temperature": 0.5}, "temperatures"), ({"return_logits": True}, "logits")],
)
def test_cat_refuses_results_that_do_not_agree(llama, other, message):
    parts = [rollout.generate(llama, [[1]], max_new_tokens=1, **each) for each in ({}, other)]
    with pytest.raises(ValueError, match=message):
        Rollouts.cat(parts)


def test_to_moves_every_tensor(llama):
    out = rollout.generate(llama, [[1]], max_new_tokens=2, return_logits=True)
    moved = vars(out.to("meta")).values()
    assert {x.device.type for x in moved if isinstance(x, torch.Tensor)} == {"meta"}
    assert out.tokens.device.type == "cpu"


def test_a_pickle_without_errors_still_opens(llama):
    out = rollout.generate(llama, tiny.prompts(3, 2), max_new_tokens=2)
    del out.errors
    assert pickle.loads(pickle.dumps(out))[[1]].errors == [None]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_torch_load_opens_saved_rollouts_without_running_code(version):
    path = Path(__file__).parent / "fixtures" / f"rollouts-v{version}" / "rollouts.pt"
    safe, unsafe = torch.load(path), torch.load(path, weights_only=False)
    assert (safe.completions, safe.stats) == (unsafe.completions, unsafe.stats)
    assert torch.equal(safe.policy_version, unsafe.policy_version)
