"""GRPO and PPO: from a batch's rewards to its loss. ``algorithm`` has their interface."""
