import itertools
import pickle
from math import inf, nan
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import rollout

BAD = {
    "max_new_tokens": [0, -1, 2.5, nan, None, "4", [4], [4, 0], True],
    "min_new_tokens": [-1, 5, nan],
    "n": [0, 1.5, nan],
    "temperature": [-0.1, nan, inf, "1", None],
    "top_k": [0, -1, 0.5, nan],
    "top_p": [0, 1.1, nan],
    "min_p": [-0.1, 1.1, nan],
    "stop_tokens": [2, [-1], [101], ["</s>"], "2"],
    "stop_strings": ["END", [""], [3], ["needs a tokenizer"]],
    "pad_id": [0.5, "0"],
    "seed": [0.5, nan, [1], "1"],
    "logits_processors": [print, [3]],
    "return_logits": ["yes"],
    "layout": ["paged", None],
    "max_batch_size": [0, 1.5],
    "max_cache_tokens": [0, nan],
    "tokenizer": ["gpt2"],
    "temprature": [1],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_option_is_named(llama, name):
    for value in BAD[name]:
        with pytest.raises((ValueError, TypeError), match=name):
            rollout.generate(llama, [[1], [2]], **{"max_new_tokens": 4, name: value})


def test_numbers_may_come_from_numpy_and_torch(llama):
    plain = rollout.generate(llama, [[1], [2]], max_new_tokens=[2, 3], n=2, seed=1, temperature=0.5)
    other = rollout.generate(
        llama,
        [[1], [2]],
        max_new_tokens=torch.tensor([2, 3]),
        n=np.int64(2),
        seed=torch.tensor(1),
        temperature=np.float32(0.5),
    )
    assert other.completions == plain.completions


def test_an_errors_first_argument_is_its_message_also_after_pickling(llama):
    with pytest.raises(ValueError, match="max_new_tokens") as caught:
        rollout.generate(llama, [[1]], max_new_tokens=0)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert error.args == ("max_new_tokens must be at least 1, not 0",)
        assert error.option == "max_new_tokens"


def test_a_mock_is_called_and_a_set_is_no_list_of_seeds(llama):
    processor = Mock(side_effect=lambda _, logits: logits)
    rollout.generate(llama, [[1]], max_new_tokens=2, logits_processors=[processor])
    assert processor.call_count == 2
    with pytest.raises(TypeError, match="seed must be an integer"):
        rollout.generate(llama, [[1], [2]], max_new_tokens=2, seed={1, 2})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": [range(10**12)]}, "prompt 0 has over 128 tokens"),
        ({"prompts": [range(10**30)]}, "prompt 0 has over 128 tokens"),
        ({"pad_id": 2**70}, "pad_id must be at least .* at most 9223372036854775807"),
        ({"stop_tokens": range(10**12)}, "stop_tokens has more than 10,000,000 entries"),
        ({"seed": itertools.repeat(0)}, "seed has more than 10,000,000 entries"),
    ],
)
def test_an_absurd_size_is_refused_by_name(llama, options, message):
    with pytest.raises(ValueError, match=message):
        rollout.generate(llama, **{"prompts": [[1]], "max_new_tokens": 2} | options)


def test_all_mistyped_arguments_are_named_at_once(llama):
    with pytest.raises(TypeError, match=r"(?s)'topk'.*'temprature'"):
        rollout.generate(llama, [[1]], max_new_tokens=1, topk=1, temprature=1)
