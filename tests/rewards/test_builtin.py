import pytest
import torch
from transformers import AutoModelForSequenceClassification

from rollout import hub, rewards
from rollout.rewards import overlong_penalty
from tests import oracle, tiny
from tests.saved_models import save_classifier

PROMPTS, COMPLETIONS = ["The film", "I", "A much longer prompt"], [" was good", "", " ends here"]


@pytest.mark.parametrize(
    ("completion", "cell", "expected"),
    [
        ("So 9 * 2 = 18.\n#### 18", "9 * 2 = <<9*2=18>>18\n#### 18", 1),
        ("She makes $18.00 a day.", "#### 18", 1),
        ("The total is 1,234,567.", "#### 1234567", 1),
        ("It is 1200", "#### 1,200", 1),
        ("#### 18\nThat took 3 steps.", 18, 1),
        ("#### Step 1\nWe get 18", " 18 ", 1),
        (r"So \boxed{\frac{1}{2}} of 10", 0.5, 1),
        ("It is **-3**", "-3", 1),
        ("From pages 10-3", "3", 1),
        ("About 25% of them", "25%", 1),
        ("The values are 3,4", "4", 1),
        ("#### Paris.", "paris", 1),
        ("#### 1. Add\n#### 2. Conclude\nThe answer is 18.", 18, 1),
        ("#### 9 * 2 = 18 dollars\nIn 3 steps", 18, 1),
        (r"\boxed{10\,000}", 10000, 1),
        (r"\boxed{\text{18}} after 3 days", 18, 1),
        ("#### 1. Add\n#### 2. Conclude\nThe answer is 18.", 2, 0),
        (r"\boxed{2^{10}}", 2, 0),
        (r"\boxed{2^{10}}", 10, 0),
        (r"\boxed{3\sqrt{2}}", 3, 0),
        ("It is -3", "3", 0),
        ("It is 180", "#### 18", 0),
        ("It is 1.8", "#### 8", 0),
        ("18, or rather 19", "#### 18", 0),
        ("#### 17\n18", "#### 18", 0),
        ("It is 1/0", "1", 0),
        ("", "#### 0", 0),
        ("Not Paris", "Paris", 0),
        (r"#### Answer: \boxed{B}", "B", 1),
        (r"#### Answer: \boxed{4} of 5", "4", 1),
        (r"#### Answer: \boxed{A}", "B", 0),
        ("#### **Final answer:** B", "B", 1),
        ("\\boxed{B}\n#### Explanation\nIt fits.", "B", 1),
        ("#### Answer: B\n#### Explanation\nIt fits.", "B", 1),
        ("\\boxed{A}\n#### B\n", "B", 1),
        ("#### Steps\nFirst, think.\n#### B\nI hope that helps.", "B", 1),
        ('{"city": "Paris"}', '{"city": "Paris"}', 1),
        ('{"city": "Rome"}', '{"city": "Paris"}', 0),
        (r"So \boxed{\frac{\sqrt{3}}{2}}", r"\frac{\sqrt{3}}{2}", 1),
        (r"\boxed {B}", r"#### \boxed{B}", 1),
        (r"\boxed{[1, 2]}", [1, 2], 1),
    ],
)
def test_exact_answer(completion, cell, expected):
    as_messages = [{"role": "assistant", "content": completion}]
    found = rewards.exact_answer("gold")(completions=[completion, as_messages], gold=[cell] * 2)
    assert found == [expected] * 2


@pytest.mark.parametrize(
    ("cell", "advice"),
    [
        ({"style": "rule", "ground_truth": "4"}, "gold.ground_truth"),
        ('{"style": "rule", "ground_truth": "4"}', "gold.ground_truth"),
        (["4", "four"], "gold.0"),
    ],
)
def test_a_cell_with_several_values_is_refused_with_a_path_that_works(cell, advice):
    with pytest.raises(ValueError, match=f"column: {advice}$"):
        rewards.exact_answer("gold")(completions=["4"], gold=[cell])
    assert rewards.exact_answer(advice)(completions=["4"], gold=[cell]) == [1]


@pytest.mark.parametrize(
    ("completion", "cell", "expected"),
    [
        (r"So it is $\boxed{0.5}$.", r"\frac{1}{2}", 1),
        (r"\boxed{\{3, 1, 2\}}", r"\{1,2,3\}", 1),
        (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", 1),
        (r"\boxed{\sqrt{8}}", r"Thus $\boxed{2\sqrt{2}}$", 1),
        ("That took 3 steps.\n#### 1/4", "Half of a half.\n#### 0.25", 1),
        ("She makes 18 dollars", 18, 1),
        (r"\boxed{[0, 1)}", "$[0, 1)$", 1),
        (r"\boxed{[0, 1]}", "$[0, 1)$", 0),
        (r"\boxed{2}", r"2\pi", 0),
        ("", "0", 0),
    ],
)
def test_math_answer(completion, cell, expected):
    assert rewards.math_answer()(completions=[completion], answer=[cell]) == [expected]


def test_a_classifier_reads_a_continued_answer_as_one_message(tmp_path, tokenizer):
    save_classifier(tmp_path, tokenizer, num_labels=1)
    question = {"role": "user", "content": "?"}
    start, end, whole = ({"role": "assistant", "content": x} for x in ("It is", " 4", "It is 4"))
    reward = rewards.classifier(str(tmp_path))
    found = reward(prompts=[[question, start], [question]], completions=[[end], [whole]])
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("model_type", "pad_id"), [("bert", 0), ("llama", None), ("llama", 5), ("llama", tiny.EOS)]
)
def test_a_classifier_scores_each_text_as_it_would_alone(tmp_path, tokenizer, model_type, pad_id):
    labels = {0: "NEGATIVE", 1: "POSITIVE"}
    model = save_classifier(tmp_path, tokenizer, model_type, pad_token_id=pad_id, id2label=labels)
    reward = rewards.classifier(str(tmp_path), "positive", chat=False)
    expected = [
        model(torch.tensor([tokenizer.encode(a + b)])).logits.softmax(-1)[0, 1].item()
        for a, b in zip(PROMPTS, COMPLETIONS, strict=True)
    ]
    assert reward(prompts=PROMPTS, completions=COMPLETIONS) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="label must be one of NEGATIVE, POSITIVE, not None"):
        rewards.classifier(str(tmp_path))


def test_a_chat_reward_model_reads_its_template_and_keeps_the_end(tmp_path, tokenizer):
    model = save_classifier(tmp_path, tokenizer, num_labels=1)
    found = rewards.classifier(str(tmp_path))(prompts=["Hi", "x" * 500], completions=["Yo"] * 2)
    for reward, prompt in zip(found, ["Hi", "x" * 500], strict=True):
        text = f"<s>user: {prompt}</s>assistant: Yo</s>"
        ids = tokenizer.encode(text, add_special_tokens=False)[-tiny.CONTEXT :]
        assert reward == pytest.approx(oracle.final_value(model, ids).item(), abs=1e-5)


def test_a_classifier_may_be_loaded_already(tmp_path, tokenizer):
    unsaved = save_classifier(tmp_path, tokenizer, num_labels=1)
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    texts = {"prompts": PROMPTS, "completions": COMPLETIONS}
    assert rewards.classifier(loaded)(**texts) == rewards.classifier(str(tmp_path))(**texts)
    with pytest.raises(ValueError, match="model must come from a name or a folder"):
        rewards.classifier(unsaved)


def test_a_language_model_is_no_reward_but_may_start_a_value_model(tmp_path, tokenizer):
    tiny.llama().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"not a whole classifier: it has no score\.weight"):
        rewards.classifier(str(tmp_path))
    with pytest.raises(ValueError, match="untrained"):
        rewards.reward_model(hub.value_model(str(tmp_path)))


@pytest.mark.parametrize("kind", ["torchtune", "token"])
def test_a_reward_model_is_read_at_each_rows_last_token(kind):
    model, prompts, completions = (
        tiny.scalar(kind),
        tiny.prompts(9, 9, 2),
        [[0], [4, 0, 0], [5] * 7],
    )
    expected = [
        oracle.final_value(model, a + b).item() for a, b in zip(prompts, completions, strict=True)
    ]
    for size in (None, 2):
        found = rewards.reward_model(model, size)(prompt_ids=prompts, completion_ids=completions)
        assert found == pytest.approx(expected, abs=1e-5)


def test_the_overlong_penalty_is_trls():
    ids = [[0] * length for length in range(1, 14)]
    expected = pytest.importorskip("trl.rewards").get_soft_overlong_punishment(10, 4)(ids)
    assert overlong_penalty(10, 4)(completion_ids=ids) == expected
    with pytest.raises(ValueError, match="soft_punish_cache must be above 0 and at most 10"):
        overlong_penalty(10, 11)


@pytest.mark.parametrize("reward", [rewards.exact_answer, rewards.math_answer])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#### 18\nThat took 3 steps.", 1),
        ("#### Step 3\nSo it is 18", 1),
        ("\\fbox{18} after 3 steps", 1),
        ("<think>Perhaps \\boxed{18}? No.</think>It is 20.", 0),
        ("Perhaps \\boxed{20}? No.</think>It is 18.", 1),
        ("<think>It is \\boxed{18}", 0),
    ],
)
def test_the_answer_is_what_is_marked_after_any_thinking(reward, text, expected):
    assert reward()(completions=[text], answer=["18"]) == [expected]
