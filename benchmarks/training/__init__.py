"""Seconds a step of the PPO and GRPO recipes, beside torchtune's PPO and TRL's GRPO."""
