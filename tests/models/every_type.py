"""Walks the installed transformers' models of text, and of images and text, as tiny random ones.

``python -m tests.models.every_type [type ...]`` prints what becomes of each, and the counts. It
fails if any is wrong, or fails without a reason.
"""

import sys
import warnings
from collections import defaultdict
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, logging
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

import rollout
from rollout.errors import InputError, InputTypeError
from rollout.models import make_shadow
from rollout.scoring.score import replayed_scores
from tests import oracle, tiny, tiny_vision
from tests.models.tiny_configs import tiny_config

ALL_TYPES = tuple(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
IMAGE_TYPES = tuple(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
PROMPTS = tiny.prompts(13, 2, 7, 7)
MAX_WEIGHTS = 100_000_000
# With our usual weights, these scale their activations up until their own rounding is above 2e-4.
MAGNIFY_ROUNDING = ("dots3_note_text", "longcat_flash")


class Outcome(NamedTuple):
    kind: str
    detail: str = ""


def build(model_type, width=32, **settings):
    config = tiny_config(CONFIG_MAPPING[model_type], width, **settings)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).num_parameters()
    if weights > MAX_WEIGHTS:
        raise MemoryError(f"it still has {weights:,} weights")
    model = tiny.randomize(AutoModelForCausalLM.from_config(config))
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):  # or a state would be forgotten within a token or two
            weight.data -= 4
        if model_type in MAGNIFY_ROUNDING and weight.ndim > 1:
            weight.data *= 0.5
    return model


def walk_one(model_type, width=32):
    """An assertion fails if the model is run and is wrong."""
    try:
        model = build(model_type, width)
        with torch.no_grad():
            assert oracle.logits(model, PROMPTS[0]).isfinite().any()
    except Exception as error:
        return Outcome("not built", _first_line(error))
    try:
        shadow = make_shadow(model)
    except (InputError, InputTypeError) as error:
        can_generate = _generates_in_transformers(model)
        return Outcome("refused" if can_generate else "refused by both", str(error))
    options = {"max_new_tokens": [12, 12, 3, 9], "n": 2, "max_batch_size": 5, "seed": 0}
    out = rollout.generate(model, PROMPTS, **options)
    oracle.assert_matches(model, PROMPTS, out)
    with torch.no_grad():
        scored = rollout.score(model, out)
    torch.testing.assert_close(scored, out.logprobs, atol=oracle.TOLERANCE, rtol=0)
    if shadow.has_experts and not shadow.general_reason:
        assert_replays_routing(
            model, rollout.generate(model, PROMPTS, keep_routing=True, **options)
        )
        return Outcome("fast", "replays its routing")
    if not shadow.general_reason:
        return Outcome("fast")
    if shadow.can_merge:
        return Outcome("general", shadow.general_reason)
    return Outcome("general, equal lengths" if shadow.has_cache else "general, no cache")


@torch.no_grad()
def assert_replays_routing(model, out):
    """Its own routing changes nothing. Another one reaches its experts."""
    own = replayed_scores(model, out)
    torch.testing.assert_close(own.logprobs, out.logprobs, atol=oracle.TOLERANCE, rtol=0)
    assert not own.rerouted.any()
    out.routing = [routing.flip(0) for routing in out.routing]
    given = []
    for path, module in model.named_modules():
        if path.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs: given.extend(inputs[1:3]))
    make_shadow(model)  # which probes a model with new hooks, on other tokens
    given.clear()
    other = replayed_scores(model, out[0])
    assert other.rerouted.any()
    assert (other.logprobs - own.logprobs[0]).abs().max() > oracle.TOLERANCE
    kept = [x.long().sort().values for x in out.routing[0].unbind(1)]
    if getattr(model.config, "zero_expert_num", 0):  # LongCat renumbers those after its router
        return
    for each in (x for x in given if torch.is_tensor(x) and x.ndim == 2):
        if each.is_floating_point():
            assert each.all(), "a kept expert has no weight"
        else:
            assert any(torch.equal(each.sort().values, layer) for layer in kept)


def walk_one_with_images(model_type, width=32):
    first, second = tiny_vision.picture(0, (112, 84)), tiny_vision.picture(1, (112, 84))
    user, third = tiny_vision.user, tiny_vision.picture(2, (84, 140))
    chats = [
        [user(first, "Hi")],
        [user(second, "Hi")],
        [user("Hi")],
        [user("A", third, "B", first)],
    ]
    try:
        model, processor = tiny_vision.build(model_type, width)
        ids = tiny_vision.prompt_ids(processor, [user(first, "?")])
        with torch.no_grad():
            assert model(**tiny_vision.inputs_of(processor, ids, [first])).logits.isfinite().any()
    except Exception as error:
        return Outcome("not built", _first_line(error))
    options = {"max_new_tokens": 5, "n": 2, "max_batch_size": 5, "seed": 0, "tokenizer": processor}
    try:
        out, limit = rollout.generate(model, chats[:3], **options), ""
    except (InputError, InputTypeError) as error:
        return Outcome("refused", str(error))
    try:
        out = rollout.generate(model, chats, **options)
    except InputError:
        chats, limit = chats[:3], ", one image in a row"
    tiny_vision.assert_matches(model, processor, chats, out)
    with torch.no_grad():
        scored = rollout.score(model, out)
    torch.testing.assert_close(scored, out.logprobs, atol=oracle.TOLERANCE, rtol=0)
    reason = make_shadow(model, probe=out.images[0][0].sample).general_reason
    return Outcome(f"general{limit}", reason) if reason else Outcome(f"fast{limit}")


def _generates_in_transformers(model):
    try:
        model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=3, do_sample=False)
    except Exception:
        return False
    return True


def _first_line(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"


def main(model_types):
    logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    failures = 0
    for title, known, walk in (
        ("Text", ALL_TYPES, walk_one),
        ("Images", IMAGE_TYPES, walk_one_with_images),
    ):
        print(f"\n# {title}")
        failures += walk_all([x for x in known if x in model_types or not model_types], walk)
    unknown = set(model_types) - {*ALL_TYPES, *IMAGE_TYPES}
    return f"No such type: {', '.join(unknown)}" if unknown else min(failures, 1)


def walk_all(model_types, walk):
    """Returns how many have failed."""
    by_kind = defaultdict(list)
    for model_type in model_types:
        try:
            outcome = walk(model_type)
            # In a wider model, the linear layers are tuned.
            wide = walk(model_type, width=192)
            assert wide.kind in (outcome.kind, "not built"), f"a wider one is: {wide}"
        except Exception as error:
            outcome = Outcome("FAILED", _first_line(error))
        print(f"{model_type:28} {outcome.kind:24} {outcome.detail}", flush=True)
        by_kind[outcome.kind].append(model_type)
    for kind, found in sorted(by_kind.items()):
        print(f"\n{kind} ({len(found)}): {', '.join(found)}")
    return len(by_kind.get("FAILED", ()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
