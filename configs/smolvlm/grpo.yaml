# SmolVLM-256M-Instruct learns to count the red dots in a picture.
#
#   rollout run grpo --config smolvlm/grpo

policy_model:
  _component_: rollout.hub.transformers_model
  name: HuggingFaceTB/SmolVLM-256M-Instruct

tokenizer:
  _component_: rollout.hub.processor
  name: ${policy_model.name}
  do_image_splitting: false  # one tile of 64 tokens for each picture, in place of 17

dataset:
  source:  # or a file of your own, with a column image or images
    _component_: rollout.configs.dots.rows
    count: 192

rewards:
  - _component_: rollout.configs.dots.is_right

seed: 0
max_steps: 24
batch_size: 16  # prompts a step
n: 8  # samples a prompt
max_generated_tokens: 6
temperature: 1.0

optimizer:
  _component_: torch.optim.AdamW
  lr: 1e-5
  weight_decay: 0.0
clip_grad_norm: 1.0

eval:
  holdout: 64
  n: 4

device: auto
dtype: fp32

output_dir: null  # a new, dated folder under outputs/
keep_checkpoints: 1
