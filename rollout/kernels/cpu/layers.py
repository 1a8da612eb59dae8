"""A tuned forward for the whole of a plain pre-norm layer. An adapter says which types are such."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollout.kernels.cpu.decoder_layer import DecoderLayer, Norm, Room, Sizes
from rollout.kernels.cpu.jit.rowwise import weight_array
from rollout.kernels.cpu.linear import IN_PLACE_ROWS, Into, Layer, array_product
from rollout.kernels.cpu.modules import suits_kernels
from rollout.kernels.cpu.tuning import Tuner
from rollout.models.attention import Router
from rollout.models.copying import is_plain

Turner = Callable[[Any], Into | None]  # from a step's positions to its rotation of q and k


class Parts(NamedTuple):
    """Of ``y = x + output(attention(norm(x)))``, and then ``y + swiglu(norm(y))``."""

    norms: Sequence[tuple[Tensor, float]]  # RMS: attention's, the MLP's, and perhaps q's and k's
    linears: Sequence[Any]  # q, k, v, output, gate, up, down
    head_size: int
    turner: Turner


class LayerTuner:
    """For the layers of one shadow, whose forward gets its ``positions`` by that name."""

    def __init__(self, tuner: Tuner, router: Router, positions: str) -> None:
        self._tuner, self._router, self._positions = tuner, router, positions
        self._room = lru_cache(maxsize=1)(Room)
        self._last: tuple[Turner | None, Any, Into | None] = None, None, None

    def tune(self, layer: nn.Module, index: int, parts: Parts) -> None:
        """Its own forward still runs long steps, and the first, which gives the router its spec."""
        _, *children = layer.modules()
        weights = [weight for weight, _ in parts.norms]
        weights += [x for linear in parts.linears for x in linear._parameters.values()]
        if (
            "forward" in vars(layer)
            or not all(map(is_plain, children))
            or not all(x is None or suits_kernels(x) for x in weights)
            or any(type(linear) is not nn.Linear for linear in parts.linears)
        ):
            return
        q, k, v, o, gate, up, down = (Layer(x.weight, x.bias) for x in parts.linears)
        products = list(filter(None, map(array_product, ([q, k, v], [o], [gate, up], [down]))))
        (n, e), d = q.weight.shape, parts.head_size
        shapes = zip(parts.norms, (e, e, d, d), strict=False)
        if len(products) < 4 or any(weight.shape != (size,) for (weight, _), size in shapes):
            return
        sizes = Sizes(e, n // d, len(k.weight) // d, d, len(up.weight))
        first, second, *heads = (Norm(weight_array(w), np.float32(eps)) for w, eps in parts.norms)
        run = DecoderLayer(first, products[0], tuple(heads), products[1], second, *products[2:])
        own, router = type(layer).forward, self._router

        def forward(x: Tensor, **others: Any) -> Tensor:
            spec, (b, t, width) = router.specs.get(index), x.shape
            fits = b == 1 and t <= IN_PLACE_ROWS and width == e and suits_kernels(x)
            fits = fits and not torch.is_autocast_enabled("cpu")
            if spec and fits and (turn := self._turn(parts.turner, others[self._positions])):
                return run(x, self._room(t, sizes), turn, partial(router.route, spec))
            return own(layer, x, **others)

        self._tuner.replace(layer, forward)

    def _turn(self, turner: Turner, positions: Any) -> Into | None:
        if self._last[0] is not turner or self._last[1] is not positions:
            self._last = turner, positions, turner(positions)
        return self._last[2]
