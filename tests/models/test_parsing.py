"""What the policy wrote is read as it was meant, in every chat template that TRL ships."""

import copy
import json
import re

import pytest
from trl.chat_template_utils import add_response_schema

from rollout.models.call_formats import Call
from rollout.models.chat import tool_schema
from rollout.models.parsing import TurnParser
from rollout.models.tokenizers import wrap_tokenizer
from tests.templates import NAMES, encode, spelled, tokenizer_for

QUESTION = [{"role": "user", "content": "Which city?"}]
# Their calls are read by a tokenizer's own response_template, or else refused.
OTHER_CALLS = ("deepseekv4", "diffusion_gemma", "gemma4", "inkling", "lfm2", "muse", "olmo3")


def note(text: str, count: int = 1, tags: list[str] | None = None, mix: int | str | None = 0):
    """Write a note.

    Args:
        text: Its text.
        count: How often.
        tags: Any tags.
        mix: A number or a word.
    """


SCHEMAS = [tool_schema(note)]


def written(tokenizer, message, **arguments):
    """The ids before the template's rendering of ``message``, and those of that turn."""
    render = tokenizer.apply_chat_template
    prompt = render(QUESTION, add_generation_prompt=True, return_dict=False, **arguments)
    whole = render([*QUESTION, {"role": "assistant", **message}], return_dict=False, **arguments)
    pairs = enumerate(zip(prompt, whole, strict=False))
    shared = next((index for index, (a, b) in pairs if a != b), len(prompt))
    turn, ends = whole[shared:], wrap_tokenizer(tokenizer).ends_of_calls
    length = next((index + 1 for index, x in enumerate(turn) if x in ends), len(turn))
    return whole[:shared], turn[:length]


def written_call(tokenizer, arguments):
    for form in (arguments, json.dumps(arguments)):
        call = {"type": "function", "function": {"name": "note", "arguments": form}}
        try:
            before, turn = written(tokenizer, {"content": "", "tool_calls": [call]}, tools=SCHEMAS)
        except Exception:
            continue
        return (before, turn) if "note" in tokenizer.decode(turn) else None
    return None


def parse(name, turn, *, tools=True, **arguments):
    tokenizer = tokenizer_for(name)
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_dict=False, **arguments
    )
    ids = encode(tokenizer, turn) if isinstance(turn, str) else turn
    return TurnParser(wrap_tokenizer(tokenizer), reads_calls=tools).parse(ids, prompt, SCHEMAS)


@pytest.mark.parametrize("name", NAMES)
def test_whatever_a_template_writes_is_read_back_or_refused_by_name(name):
    tokenizer = tokenizer_for(name)
    parser = TurnParser(wrap_tokenizer(tokenizer))
    parser.require_reads_reasoning()
    message = {"content": "Oslo, é 18.", "reasoning_content": "Rome or Bern"}
    if name.startswith(("idefics", "llava", "smolvlm")):  # they take only lists of parts
        message["content"] = [{"type": "text", "text": message["content"]}]
    if not name.startswith("llava"):
        before, turn = written(tokenizer, message)  # up to the first token that would stop a row
        parsed = parser.parse(turn, before)
        assert parsed.final_answer.strip() == "Oslo, é 18."
        assert not parsed.calls
        if "Rome" in tokenizer.decode(turn):
            assert "Rome or Bern" in (parsed.reasoning or parsed.content)

    text = 'a "b"\n</think> and </tool_call><tool_call> é'
    arguments = {"text": text, "count": 3, "tags": ["x", "007"]}
    call = written_call(tokenizer, arguments)
    if call is None or name.startswith(OTHER_CALLS):
        with pytest.raises(ValueError, match=f"chat template of {name}"):
            TurnParser(wrap_tokenizer(tokenizer), reads_calls=True)
    else:
        parsed = TurnParser(wrap_tokenizer(tokenizer), reads_calls=True).parse(*call[::-1], SCHEMAS)
        assert (parsed.calls, parsed.content) == ([Call("note", arguments)], "")


@pytest.mark.parametrize("name", ["gemma4", "lfm2_2_5"])
def test_a_response_template_reads_the_calls_that_we_do_not(name):
    tokenizer = add_response_schema(copy.deepcopy(tokenizer_for(name)))
    before, turn = written_call(tokenizer, {"text": "Hi", "count": 3})
    parsed = TurnParser(wrap_tokenizer(tokenizer), reads_calls=True).parse(turn, before, SCHEMAS)
    assert parsed.calls == [Call("note", {"text": "Hi", "count": 3})]


@pytest.mark.parametrize("name", NAMES)
def test_trls_response_templates_give_the_same_answer_and_calls(name):
    try:
        tokenizer = add_response_schema(copy.deepcopy(tokenizer_for(name)))
    except ValueError:
        pytest.skip("TRL has no response template for it")
    parser = TurnParser(wrap_tokenizer(tokenizer))
    before, turn = written(tokenizer, {"content": "Oslo", "reasoning_content": "Rome or Bern"})
    parsed = parser.parse(turn, before)
    assert (parsed.content.strip(), parsed.final_answer.strip()) == ("Oslo", "Oslo")
    assert parsed.reasoning == "Rome or Bern" or "Rome" not in tokenizer.decode(turn)
    if call := written_call(tokenizer, {"text": "Hi", "count": 3}):
        assert parser.parse(*call[::-1], SCHEMAS).calls == [
            Call("note", {"text": "Hi", "count": 3})
        ]


def test_a_response_template_gets_no_thinking_no_spelled_mark_and_no_stop_string():
    def read(name, turn, **arguments):
        tokenizer = add_response_schema(copy.deepcopy(tokenizer_for(name)))
        prompt = tokenizer.apply_chat_template(
            QUESTION, add_generation_prompt=True, return_dict=False
        )
        ids = encode(tokenizer, turn) if isinstance(turn, str) else turn
        return TurnParser(wrap_tokenizer(tokenizer)).parse(ids, prompt, SCHEMAS, **arguments)

    call = "<|tool_call_start|>[note(text='a')]<|tool_call_end|>"
    assert read("deepseek_r1_distill", "maybe 18").final_answer == ""
    assert read("lfm2_2_5_v3", f"<think>Hm</think>{call}").calls == [Call("note", {"text": "a"})]
    assert not read("lfm2_2_5_v3", f"<think>Hm {call}").calls
    assert not read("lfm2_2_5_v3", f"<think>Hm {call}</think>No.").calls
    assert not read("lfm2_2_5", spelled(call)).calls
    assert read("gemma4", "Oslo STOP", cut=" STOP").content == "Oslo"


def test_thinking_in_unknown_marks_is_refused_by_name():
    tokenizer = copy.deepcopy(tokenizer_for("qwen3"))
    tokenizer.chat_template = tokenizer.chat_template.replace("think>", "ponder>")
    with pytest.raises(ValueError, match=r"chat template of qwen3.*response_template"):
        TurnParser(wrap_tokenizer(tokenizer)).require_reads_reasoning()


def test_channels_give_the_content_with_the_reasoning_beside_it():
    thought = "<|channel|>analysis<|message|>Rome or Oslo"
    turn = f"{thought}<|end|><|start|>assistant<|channel|>final<|message|>Oslo<|return|>"
    expected = {"role": "assistant", "content": "Oslo", "thinking": "Rome or Oslo"}
    assert parse("gptoss", turn, tools=False).message() == expected
    assert parse("gptoss", thought, tools=False).final_answer == ""


def test_thinking_stays_in_the_content_where_trl_leaves_it():
    turn = "<think>\nRome\n</think>\n\nOslo"
    assert parse("qwen3", f"{turn}<|im_end|>", tools=False).message()["content"] == turn
    with_tools = parse("qwen3", f"{turn}<|im_end|>").message()
    assert with_tools == {"role": "assistant", "content": "Oslo", "reasoning_content": "Rome"}


@pytest.mark.parametrize(
    ("name", "turn", "arguments", "answer"),
    [
        ("qwen3", "<think>18?</think>20", {}, "20"),
        ("qwen3", "<think>It is 18", {}, ""),
        ("qwen3", "<think>a</think>18<think>or not", {}, ""),
        ("qwen3_thinking_2507", "It is 18", {}, ""),
        ("deepseek_r1_distill", "18?</think>20", {}, "20"),
        ("qwen3_5_think", "It is 18", {"enable_thinking": False}, "It is 18"),
        ("smollm2", "<think>18?</think>20", {}, "20"),
        ("mistral_large_4", "[THINK]It is 18", {}, ""),
        ("gemma4", "<|channel>thought\n18?<channel|>20", {}, "20"),
    ],
)
def test_only_what_follows_finished_thinking_is_the_answer(name, turn, arguments, answer):
    assert parse(name, turn, tools=False, **arguments).final_answer == answer


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("Think in <think> tags. A:", "18"),
        ("Use this tag: <think> Q: 9 * 2? A:", "18"),
        ("A: <think>\n", ""),
        ("A:\n<think>So", ""),
        ("User: 9 * 2?\nAssistant: <think> Okay,", ""),
    ],
)
def test_a_raw_prompt_may_open_the_thinking(prompt, answer):
    tokenizer = tokenizer_for("qwen3")
    parser = TurnParser(wrap_tokenizer(tokenizer))
    assert parser.parse(spelled("18"), encode(tokenizer, prompt)).final_answer == answer


CALL = '<tool_call>{"name": "note", "arguments": {"text": "a"}}</tool_call>'


def test_a_call_that_is_drafted_or_spelled_is_none():
    assert len(parse("qwen3", CALL).calls) == 1
    assert not parse("qwen3", f"<think>{CALL}").calls
    assert not parse("qwen3", f"<think>{CALL}</think>No.").calls
    assert not parse("qwen3_thinking_2507", CALL).calls
    assert parse("qwen3", spelled(CALL)).message() == {"role": "assistant", "content": CALL}
    still_thinking = [*spelled("</think>"), *encode(tokenizer_for("qwen3_thinking_2507"), CALL)]
    assert not parse("qwen3_thinking_2507", still_thinking).calls
    harmony = " to=functions.note<|channel|>commentary<|message|>{}"
    assert parse("gptoss", harmony).calls
    assert not parse("gptoss", spelled(harmony)).calls


@pytest.mark.parametrize("has_response_template", [False, True])
def test_a_users_parser_does_not_see_the_thinking(has_response_template):
    def parser(text):
        return [{"name": name, "arguments": {}} for name in re.findall(r"call (\w+)", text)]

    tokenizer = copy.deepcopy(tokenizer_for("qwen3"))
    if has_response_template:
        add_response_schema(tokenizer)
    reader = TurnParser(wrap_tokenizer(tokenizer), reads_calls=True, tool_parser=parser)
    assert reader.parse(encode(tokenizer, "<think>call a</think>call b"), []).calls == [Call("b")]


def tagged(*parameters):
    return f"<tool_call>\n<function=note>\n{''.join(parameters)}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("text", "None", "None"),
        ("text", "007", "007"),
        ("text", "a</parameter>b</function>", "a</parameter>b</function>"),
        ("mix", "5", 5),
        ("mix", "five", "five"),
        ("mix", "None", None),
        ("tags", "None", None),
        ("tags", '["a"]', ["a"]),
        ("count", "3.0", 3),
    ],
)
def test_a_tagged_value_has_the_type_of_its_hint(key, text, value):
    (call,) = parse("qwen3_coder", tagged(f"<parameter={key}>\n{text}\n</parameter>\n")).calls
    assert call == Call("note", {key: value})
    assert type(call.arguments[key]) is type(value)


@pytest.mark.parametrize(
    "parameters",
    [
        "<parameter=text>\na\n</parameter>\n<parameter=count>\n3\n",
        "<parameter=text>\na\n<parameter=count>\n3\n</parameter>\n",
        "<parameter=count>\nNone\n</parameter>\n",
        "<parameter=count>\ntrue\n</parameter>\n",
    ],
)
def test_an_unclosed_or_mistyped_parameter_is_a_malformed_call(parameters):
    (call,) = parse("qwen3_coder", tagged(parameters)).calls
    assert call.problem
