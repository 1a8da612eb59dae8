"""A model in the wrappers that trainers put around it."""

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper


def layers(model):
    return model.model.layers if hasattr(model, "config") else model.layers


def never_compile(graph, inputs):
    raise AssertionError("generation compiled the user's model")


def compiled(model):
    return torch.compile(model, backend=never_compile)


def compiled_layers(model):
    for index, layer in enumerate(layers(model)):
        layers(model)[index] = compiled(layer)
    return model


def checkpointed(model):
    if hasattr(model, "config"):
        model.gradient_checkpointing_enable()
    else:
        for index, layer in enumerate(model.layers):
            model.layers[index] = checkpoint_wrapper(layer)
    return model.train()
