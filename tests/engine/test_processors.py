import pytest
import torch
import transformers

import rollout
from tests import oracle, tiny


@pytest.mark.parametrize("as_one_entry", [False, True])
def test_transformers_logits_processors_give_what_its_generate_gives(llama, layout, as_one_entry):
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(3.0),
            transformers.NoRepeatNGramLogitsProcessor(1),
        ]
    )
    prompts = tiny.prompts(9, 2, 5)
    given = [processors] if as_one_entry else processors
    options = {"max_new_tokens": 12, "temperature": 0, "layout": layout, "pad_id": 3}
    out = rollout.generate(llama, prompts, logits_processors=given, **options)
    for prompt, completion in zip(prompts, out.completions, strict=True):
        theirs = llama.generate(
            torch.tensor([prompt]), max_new_tokens=12, logits_processor=processors
        )
        assert completion == theirs[0, len(prompt) :].tolist()
    assert out.completions != rollout.generate(llama, prompts, **options).completions
    oracle.assert_matches(llama, prompts, out)
