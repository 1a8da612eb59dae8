"""Images in what the user's code returns, wherever they stand and also as arrays."""

import base64

import numpy as np
import pytest
import torch

from rollout.engine.options import Options
from rollout.environments.per_sample import Environments
from rollout.models.tokenizers import wrap_tokenizer
from tests import tiny
from tests.engine.test_images import CHATS, B, built, generate, png

FRAME = np.array(B)
MCP = {"type": "image", "data": base64.b64encode(png(B)).decode(), "mimeType": "image/png"}


def after_a_tool(result):
    def look():
        """Look around."""
        return result

    qwen, call = built("qwen3_vl"), '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
    script = tiny.script([*qwen[1].tokenizer.encode(call, add_special_tokens=False), tiny.EOS])
    script_then_end = [script, ends_after_a_reply]
    options = {"tools": [look], "logits_processors": script_then_end, "max_new_tokens": 220}
    out = generate(qwen, CHATS[2:3], n=1, **options)
    return qwen[1].decode(out.completions[0]), pixels(out)


def ends_after_a_reply(rows, logits):
    logits[:, tiny.EOS] += 1e6 * rows[0].turn_number
    return logits


def pixels(out):
    return [image.open().tobytes() for image in out.images[0]] if out.images else []


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (FRAME, ""),
        (torch.tensor(FRAME).permute(2, 0, 1), ""),
        ((FRAME, 1.5), ""),
        ({"pixels": FRAME, "lives": 3}, '{"pixels": "image 1", "lives": 3}'),
        ({"content": [MCP]}, '{"content": ["image 1"]}'),
    ],
    ids=["array", "tensor", "tuple", "dict", "MCP's result"],
)
def test_the_policy_sees_a_tools_image_and_not_its_text(result, text):
    completion, images = after_a_tool(result)
    assert f"tool: {text}<|vision_start|><image>" in completion
    assert images == [B.tobytes()]


def test_any_other_table_is_written_as_lists():
    completion, images = after_a_tool({"board": np.eye(2, dtype=np.uint8)})
    assert 'tool: {"board": [[1, 0], [0, 1]]}' in completion
    assert not images


def replying(reply):
    options = {"stop_tokens": [7], "logits_processors": [tiny.script([5, 7])], "max_new_tokens": 60}
    options["environment"] = lambda turn: None if turn.number else reply
    return generate(built("qwen3_vl"), CHATS[2:3], n=1, **options)


def test_an_environment_may_return_a_frame():
    assert pixels(replying(FRAME)) == [B.tobytes()]


def test_an_array_that_is_no_frame_is_an_error_and_no_long_reply():
    assert replying(FRAME / 255).finish_reasons == ["error"]


def test_reset_may_return_a_frame(tokenizer):
    class Game:
        def reset(self):
            return ["You see", FRAME]

    options = Options(max_new_tokens=1)
    games = Environments(wrap_tokenizer(tokenizer), options, factories={None: Game})
    (game,) = games.start([("Play.", {}, "row 1")])
    text, image = game.observation
    assert (text["text"], image["image"].open().tobytes()) == ("You see", B.tobytes())
