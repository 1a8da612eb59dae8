"""The start-up work that each rank would do. The server that forks the ranks does it once.

Our own kernels stay out: loading one starts OpenMP, after which a process cannot be forked.
"""

import gc
from importlib import import_module

import numba
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

for name in (
    "rollout.recipes.generate",
    "rollout.recipes.grpo",
    "rollout.recipes.ppo",
    "rollout.models.torchtune.shadow",
    "rollout.models.transformers",
    "transformers.models.llama.modeling_llama",
    "matplotlib.backends.backend_agg",
    "peft",
    "pytest",
    "wandb",
    "tests.tiny",
):
    import_module(name)

get_checkpoint_conversion_mapping("llama")  # the first call builds a table for every model type
numba.njit(lambda: 0)()  # Numba loads most of itself with its first function
gc.freeze()  # or each rank's full collections walk all these objects
