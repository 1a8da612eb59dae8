# Qwen3 4B with LoRA on GSM8K, for one 24 GB GPU.
# It fits by the memory plan. It has not run on a GPU, and has not been tuned.
#
#   rollout run grpo --config qwen3/grpo_lora

policy_model:
  _component_: rollout.hub.transformers_model
  name: Qwen/Qwen3-4B

tokenizer:
  _component_: rollout.hub.tokenizer
  name: ${policy_model.name}

lora:
  rank: 16

dataset:
  source: openai/gsm8k
  name: main
  column: question
  chat: true

rewards:
  - _component_: rollout.rewards.exact_answer

seed: 0
max_steps: 500
max_generated_tokens: 4096  # with the thinking
temperature: 1.0
batch_size: 8  # prompts a step
n: 8  # samples a prompt

kl_coeff: 0.0  # so no reference is kept
algorithm: grpo  # or dr_grpo, dapo, gspo, cispo, rloo, reinforce_pp

optimizer:
  _component_: torch.optim.AdamW
  lr: 1e-5
  weight_decay: 0.0
clip_grad_norm: 1.0

eval:
  split: test
  limit: 256
  every_n_steps: 25

device: cuda
dtype: bf16
enable_activation_checkpointing: true

output_dir: null  # a new, dated folder under outputs/
resume_from_checkpoint: false
save_every_n_steps: 25

metric_logger:
  _component_: torchtune.training.metric_logging.DiskLogger
