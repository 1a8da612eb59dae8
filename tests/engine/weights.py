"""Watching memory, and changing a model's weights."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def load_new_parameters(model):
    model.load_state_dict({name: 1.2 * x for name, x in model.state_dict().items()}, assign=True)


class Allocations(TorchDispatchMode):
    """Watches every tensor that an operator returns, but for views of the weights."""

    def __init__(self, model):
        super().__init__()
        self.weights = {weight.data_ptr() for weight in model.parameters()}
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and (x.is_mkldnn or x.data_ptr() not in self.weights):
                self.seen.append((x.numel(), weakref.ref(x)))
        return result

    @property
    def largest(self):
        return max(size for size, _ in self.seen)

    @property
    def alive(self):
        return sum(size for size, tensor in self.seen if tensor() is not None)
