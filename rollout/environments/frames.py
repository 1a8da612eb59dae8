"""Arrays in what a tool or an environment returns, such as the frames of Gym's games."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image


def with_frames_as_images(value: Any) -> Any:
    """Each array of RGB or RGBA bytes becomes an image. Any other table becomes nested lists.

    An array's text would have only its corners. A flat array may be token ids, and stays.
    """
    return replaced(value, _plain)


def replaced(value: Any, change: Callable[[Any], Any]) -> Any:
    """``change`` applied at every depth. A container in which nothing changes keeps its type."""
    if (changed := change(value)) is not value or not isinstance(value, dict | list | tuple):
        return changed
    old = value.values() if isinstance(value, dict) else value
    new = [replaced(item, change) for item in old]
    if all(map(operator.is_, old, new)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else new


def _plain(value: Any) -> Any:
    if not isinstance(value, np.ndarray | torch.Tensor) or value.ndim < 2:
        return value
    if value.ndim == 3 and value.dtype in (np.uint8, torch.uint8):
        frame = value if isinstance(value, np.ndarray) else value.cpu().numpy()
        for pixels in (frame, frame.transpose(1, 2, 0)):  # Gym's order, and then torchvision's
            if pixels.shape[2] in (3, 4):
                return Image.fromarray(pixels.copy())  # a game may draw on the same array again
    return value.tolist()
