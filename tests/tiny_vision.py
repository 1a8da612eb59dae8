"""Tiny random models that see, each with transformers' own processor, and their oracle."""

import inspect
import re
from importlib.util import find_spec
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
    ProcessorMixin,
)
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from tests import oracle, tiny
from tests.models.tiny_configs import HEADS, tiny_settings

FAMILIES = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "idefics3", "smolvlm")
VOCAB, CONTEXT, MAX_WEIGHTS = 384, 8192, 100_000_000
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for x in m.content %}{% if x.type == 'image' %}MARK{% else %}{{ x.text }}{% endif %}"
    "{% endfor %}{% endif %}{% for x in m.tool_calls or [] %}<tool_call>\n{{ x.function | tojson }}"
    "\n</tool_call>{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def picture(seed, size=(40, 24)):
    noise = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR)


def user(*parts, role="user"):
    """A message of these texts and images."""
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x}
        for x in parts
    ]
    return {"role": role, "content": content}


def build(model_type, width=32, **text_settings):
    """A model and its processor."""
    small = _small(model_type, width)
    kind = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[CONFIG_MAPPING[model_type]]
    # SmolVLM's own processor needs those of video.
    processor = _processor("idefics3" if model_type == "smolvlm" else model_type, small)
    settings = tiny_settings(CONFIG_MAPPING[model_type](), width) | small.get("model", {})
    text = settings.get("text_config") or settings
    sizes = dict.fromkeys(
        ["vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size"], VOCAB
    )
    text |= {k: x for k, x in (sizes | {"max_position_embeddings": CONTEXT}).items() if k in text}
    text |= {"pad_token_id": tiny.EOS, "eos_token_id": None} | small.get("text", {}) | text_settings
    defaults = CONFIG_MAPPING[model_type]().to_dict()
    if "mrope_section" in inspect.getsource(inspect.getmodule(kind)):
        text |= _on_three_axes(defaults["text_config"], text.get("head_dim") or width // HEADS)
    if vision := settings.get("vision_config"):
        vision |= _vision_sizes(
            defaults["vision_config"] or vision, processor.image_processor, width
        )
        vision |= small.get("vision", {})
    settings |= _token_ids(defaults, processor)
    config = CONFIG_MAPPING[model_type](**settings)
    with torch.device("meta"):
        weights = AutoModelForImageTextToText.from_config(config).num_parameters()
    if weights > MAX_WEIGHTS:
        raise MemoryError(f"it still has {weights:,} weights")
    model = tiny.randomize(AutoModelForImageTextToText.from_config(config))
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):  # or a state would be forgotten within a token or two
            weight.data -= 4
        if model_type.startswith("qwen3_5") and weight.ndim > 1:  # or it magnifies its own rounding
            weight.data *= 0.5
        if weight.ndim > 3:  # a convolution on pixels
            weight.data *= (weight.shape[-1] / weight[0].numel()) ** 0.5
    model.generation_config.eos_token_id = None
    return model, processor


def inputs_of(processor, ids, images, sampled=()):
    """What the processor gives for a row with these ids, which it need not have written."""
    if not images:
        return {"input_ids": torch.tensor([ids])}
    chat = [user(*(x for image in images for x in (image, "?")))]
    options = {"tokenize": True, "return_dict": True, "add_generation_prompt": True}
    inputs = dict(processor.apply_chat_template(chat, **options, **_TENSORS))
    own, tokens = inputs.pop("input_ids"), torch.tensor([ids])
    inputs.pop("attention_mask", None)
    for name, x in inputs.items():
        if torch.is_tensor(x) and x.shape == own.shape:  # the kind of each token, by its id
            inputs[name] = torch.isin(tokens, own[x > 0]).to(x.dtype)
            inputs[name][0, list(sampled)] = (
                0  # or an image could read a mark that is sampled later
            )
        elif torch.is_tensor(x) and x.is_floating_point():  # Llama 4's pixels come in bf16
            inputs[name] = x.float()
    return inputs | {"input_ids": tokens}


def prompt_ids(processor, chat):
    options = {"tokenize": True, "add_generation_prompt": True}
    return processor.apply_chat_template(chat, **options, **_TENSORS)[0].tolist()


def images_of(*chats):
    parts = (
        x for chat in chats for m in chat if isinstance(m["content"], list) for x in m["content"]
    )
    return [part["image"] for part in parts if part["type"] == "image"]


def logprobs(model, processor, out, images):
    """``[b, r]``, from the model's own forward on each row alone. ``images`` are each row's."""
    rows = []
    for index, own in enumerate(images):
        ids = out.tokens[index][out.attention_mask[index]].tolist()
        length = int(out.lengths[index])
        sampled = (out.response_mask[index].nonzero()[:, 0] + len(ids) - length).tolist()
        logits = model(**inputs_of(processor, ids, own, sampled), use_cache=False).logits[0].float()
        every = (logits[-length - 1 : -1] / out.temperature).log_softmax(-1)
        chosen = every[range(length), ids[-length:]]
        rows.append(torch.nn.functional.pad(chosen, (0, out.responses.shape[1] - length)))
    return torch.stack(rows).where(out.response_mask, 0)


@torch.no_grad()
def assert_matches(model, processor, chats, out, replies=()):
    """Each row has the processor's ids for its chat, and the model's own logprobs."""
    n = len(out) // len(chats)
    for index in range(len(out)):
        own = out.tokens[index, : out.prompt_length][out.attention_mask[index, : out.prompt_length]]
        assert own.tolist() == prompt_ids(processor, chats[index // n])
    images = [images_of(chats[index // n], replies) for index in range(len(out))]
    expected = logprobs(model, processor, out, images)
    torch.testing.assert_close(out.logprobs, expected, atol=oracle.TOLERANCE, rtol=0)


_TENSORS = {"return_tensors": "pt"}


def _small(model_type, width):
    """The settings that make a model fit its processor. With some, an image has few tokens."""
    qwen = {
        "images": {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2048}},
        "vision": {"window_size": 16, "fullatt_block_indexes": [1]},
        "mark": "<|vision_start|>MARK<|vision_end|>",
    }
    idefics = {
        "images": {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        "vision": {"image_size": 16, "patch_size": 4},
        "processor": {"image_seq_len": 4},
    }
    square = {"size": {"height": 24, "width": 24}}
    gemma = {"images": square, "vision": {"patch_size": 4}, "mark": "MARK"}
    crop = {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}}
    clip = {"patch_size": 14, "vision_feature_select_strategy": "default"}
    clip |= {"num_additional_image_tokens": 1}
    llava = {"images": crop, "processor": clip, "vision": {"patch_size": 14}}
    grids = {"image_grid_pinpoints": [[28, 56], [56, 28], [56, 56]]}
    tiled = llava | {"images": crop | grids, "model": grids}
    tiles = {"size": {"height": 56, "width": 56}, "max_patches": 2}
    tower = tiny_settings(transformers.Gemma4VisionConfig(), width)
    pixtral = {
        "processor": {"patch_size": 14, "spatial_merge_size": 2},
        "images": {"patch_size": 28},
        "vision": {"patch_size": 14},
    }
    llama4 = dict.fromkeys(
        ["projector_input_dim", "projector_output_dim", "vision_output_dim"], width
    )
    llama4 |= {"intermediate_size": 4 * width}
    mllama = {"intermediate_layers_indices": [1], "vision_output_dim": 2 * width}
    molmo = tiny_settings(transformers.Molmo2Config().adapter_config, width)
    molmo |= {"vision_feature_layer": [1], "text_hidden_size": width}
    nine = {"processor": {"image_seq_length": 9}, "model": {"mm_tokens_per_image": 9}}
    groups = {
        "qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe qwen4 qwen4_moe": qwen,
        "idefics3 smolvlm": idefics,
        "gemma3": gemma | nine,
        "gemma4": {
            "images": {"patch_size": 2, "max_soft_tokens": 70},
            "model": {"vision_config": tower | {"position_embedding_size": 128, "patch_size": 2}},
        },
        "llava": llava,
        "vipllava": llava | {"model": {"vision_feature_layers": [-2, -1]}},
        "llava_next llava_next_video": tiled,
        "llava_onevision": {
            "images": {"size": crop["crop_size"], **grids},
            "processor": {"num_image_tokens": 4, "vision_feature_select_strategy": "full"},
            "model": grids,
            "vision": {"patch_size": 14},
        },
        "internvl": {"images": tiles, "processor": {"image_seq_length": 4}},
        "aya_vision": {"images": tiles, "processor": {"img_size": 56}, "vision": llava["vision"]},
        "exaone4_5 hyperclovax_vision_v2 ovis2_5": {"vision": {"window_size": 56}},
        "llama4": {"images": tiles, "processor": {"patch_size": 14}, "vision": llama4},
        "mllama": {"images": {"size": tiles["size"]}, "vision": mllama},
        "paligemma": {
            "images": square | {"image_seq_length": 36},
            "vision": {"patch_size": 4},
            "model": {"projection_dim": width},
        },
        "glm5_next": {"text": {"linear_num_heads": HEADS, "linear_head_dim": width // HEADS}},
        "molmo2 molmo3": {"model": {"adapter_config": molmo}},
        "mistral3 mistral_large4": pixtral,
        "deepseek_vl deepseek_vl_hybrid": {"vision": {"patch_size": 16}},
        "hunyuan_vl": {"mark": "<image_start>MARK<image_end>"},
    }  # fmt: skip
    return next((x for names, x in groups.items() if model_type in names.split()), {})


def _vision_sizes(defaults, images, width):
    """Those that the tower has, where they must be small or must be those of its processor."""
    sizes = {"depth": 2, "embed_dim": width, "deepstack_visual_indexes": [0, 1]}
    sizes |= dict.fromkeys(["out_hidden_size", "text_hidden_size", "projection_dim"], width)
    sizes |= dict.fromkeys(["num_heads", "num_key_value_heads"], HEADS)
    size = getattr(images, "crop_size", None) or getattr(images, "size", None)
    own = {"image_size": size and size.height, "patch_size": getattr(images, "patch_size", None)}
    sizes |= {name: x for name, x in own.items() if isinstance(x, int)}
    if isinstance(defaults.get("image_size"), list | tuple) and "image_size" in sizes:
        sizes["image_size"] = [sizes["image_size"]] * 2
    return {name: x for name, x in sizes.items() if name in defaults}


def _on_three_axes(defaults, head):
    """Each axis of a position rotates its own part of a head, and even the last part turns."""
    sections = [head // 2 - 2 * (head // 6), head // 6, head // 6]
    rope = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": sections}
    whole = {"partial_rotary_factor": 1.0}
    whole = whole if "partial_rotary_factor" in defaults["rope_parameters"] else {}
    return {"rope_parameters": rope | whole, **whole}


def _token_ids(defaults, processor):
    ids = prompt_ids(processor, [user(picture(0, (256, 192)))])
    special = [x for x in ids if x > tiny.EOS]
    found = {name: max(special, key=special.count) for name in defaults if name == "image_patch_id"}
    for number, name in enumerate(x for x in defaults if x.endswith(("_token_id", "_token_index"))):
        token = name.rpartition("_")[0]
        text = getattr(processor, token, None) or getattr(processor.tokenizer, token, None)
        if token == "image_token":
            found[name] = max(special, key=special.count)
        elif isinstance(text, str):
            found[name] = processor.tokenizer.convert_tokens_to_ids(text)
        elif defaults[name] is not None:
            found[name] = VOCAB - 1 - number
    return found


def _processor(model_type, small):
    """Its tokenizer gets each token that its source names."""
    kind = PROCESSOR_MAPPING.get(CONFIG_MAPPING[model_type], None)
    backend = "torchvision" if find_spec("torchvision") else "pil"
    kinds = IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type) or IMAGE_PROCESSOR_MAPPING_NAMES.get(
        model_type.removesuffix("_moe"), {}
    )
    if kind is None or not (images := getattr(transformers, kinds.get(backend) or "?", None)):
        raise LookupError(f"transformers names no processor for it that runs on {backend}")
    source = inspect.getsource(inspect.getmodule(kind))
    names = set(re.findall(r"""tokenizer(?:\.|, ")(?!add_)(\w+_token)(?:_id)?\b""", source))
    names -= set(PreTrainedTokenizerFast.SPECIAL_TOKENS_ATTRIBUTES)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=tiny.byte_tokenizer().backend_tokenizer,
        **{"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"},
        extra_special_tokens={x: f"<{x.removesuffix('_token')}>" for x in sorted(names)},
    )
    texts = re.findall(r"""["'](<\|?[\w/:-]+\|?>|\[[A-Z_]+\])["']""", source)
    tokenizer.add_tokens(sorted(set(texts)), special_tokens=True)
    images = images(**small.get("images", {}))
    # Processors of video need torchvision. One of images stands in for them, and is never called.
    parts = dict.fromkeys(kind.get_attributes(), images) | {"tokenizer": tokenizer}
    with mock.patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        processor = kind(**parts, **small.get("processor", {}))
    mark = small.get("mark", "MARK\n").replace("MARK", str(processor.image_token))
    processor.chat_template = tokenizer.chat_template = TEMPLATE.replace("MARK", mark)
    return processor
