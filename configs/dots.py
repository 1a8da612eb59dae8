"""The dataset and the reward of the config smolvlm/grpo: count the red dots among blue ones."""

import random
import re
from typing import Any

from PIL import Image, ImageDraw

QUESTION = "How many red dots are there? Answer with a number."
_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_SIDE, _CELLS = 512, 4  # each dot lies in a cell of its own


def rows(count: int, seed: int = 0, shuffled: bool = False) -> list[dict[str, Any]]:
    """With ``shuffled``, each row has another's picture, which a policy that looks gets wrong."""
    rng = random.Random(seed)
    answers = [rng.randint(1, 5) for _ in range(count)]
    pictures = [draw(red, rng.randint(1, 4), rng) for red in answers]
    if shuffled:
        rng.shuffle(pictures)
    prompt = [{"role": "user", "content": QUESTION}]
    pairs = zip(pictures, answers, strict=True)
    return [{"prompt": prompt, "image": image, "answer": answer} for image, answer in pairs]


def draw(red: int, blue: int, rng: random.Random) -> Image.Image:
    image, cell = Image.new("RGB", (_SIDE, _SIDE), "white"), _SIDE // _CELLS
    colours = ["red"] * red + ["blue"] * blue
    for colour, place in zip(colours, rng.sample(range(_CELLS**2), len(colours)), strict=True):
        centre = [(x + rng.uniform(0.4, 0.6)) * cell for x in divmod(place, _CELLS)]
        ImageDraw.Draw(image).circle(centre, rng.uniform(0.2, 0.35) * cell, fill=colour)
    return image


def is_right(final_answers: list[str], answer: list[int]) -> list[float]:
    """1 if the only number in a completion is the right one, in digits or as a word."""
    found = (re.findall(rf"\b(?:\d+|{'|'.join(_WORDS)})\b", x.lower()) for x in final_answers)
    return [float(x in ([str(n)], [_WORDS[n]])) for x, n in zip(found, answer, strict=True)]
