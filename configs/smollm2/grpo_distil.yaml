# SmolLM2-135M learns from SmolLM2-360M-Instruct, with no reward. It needs no GPU and no login.
#
#   rollout run grpo --config smollm2/grpo_distil

policy_model:
  _component_: rollout.hub.transformers_model
  name: HuggingFaceTB/SmolLM2-135M

teacher_model:
  _component_: rollout.hub.transformers_model
  name: HuggingFaceTB/SmolLM2-360M-Instruct

tokenizer:
  _component_: rollout.hub.tokenizer
  name: ${policy_model.name}

dataset:
  source: rollout://openings.txt  # bundled; else a file, or a name on the hub
  column: prompt

seed: 0
max_steps: 12
batch_size: 32  # prompts a step
n: 1  # with no reward, there is nothing to compare samples by
max_generated_tokens: 24
temperature: 1.0

optimizer:
  _component_: torch.optim.AdamW
  lr: 5e-5
  weight_decay: 0.0
clip_grad_norm: 1.0

eval:
  holdout: 0.25
  n: 16

device: auto
dtype: fp32

output_dir: null  # a new, dated folder under outputs/
resume_from_checkpoint: false
keep_checkpoints: 1
