"""torchtune's own PPO recipe, with rollout as its generator.

tune run examples/torchtune_ppo --config mistral/7B_full_ppo_low_memory

In your own copy of that recipe, call ``rollout.compat.generate`` for ``generation.generate``.
"""

import runpy
import sys
from importlib.metadata import distribution

import torchtune.generation

import rollout

# torchtune's recipes are files beside its package, and cannot be imported.
RECIPE = distribution("torchtune").locate_file("recipes/ppo_full_finetune_single_device.py")

if __name__ == "__main__":
    torchtune.generation.generate = rollout.compat.generate
    sys.argv.append("enable_kv_cache=False")  # the engine has its own
    runpy.run_path(str(RECIPE), run_name="__main__")
