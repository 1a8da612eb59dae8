# Qwen2.5 1.5B on GSM8K, sized for one 80 GB GPU.
# Its models have been built on the meta device. It has not been run on a GPU, or tuned.
#
#   tune download Qwen/Qwen2.5-1.5B-Instruct --output-dir /tmp/Qwen2.5-1.5B-Instruct
#   rollout run ppo --config qwen2_5/ppo

policy_model:
  _component_: torchtune.models.qwen2_5.qwen2_5_1_5b_instruct

checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: /tmp/Qwen2.5-1.5B-Instruct
  checkpoint_files: [model.safetensors]
  model_type: QWEN2

tokenizer:
  _component_: rollout.hub.tokenizer
  name: ${checkpointer.checkpoint_dir}

dataset:
  source: openai/gsm8k
  name: main
  column: question
  chat: true

rewards:
  - _component_: rollout.rewards.exact_answer

seed: 0
max_steps: 500
max_generated_tokens: 512
temperature: 1.0
batch_size: 256  # prompts a step
ppo_batch_size: 64  # samples an update
ppo_epochs: 2

penalise_no_eos: true
reward_penalty: 0.0
value_model: null  # a head on the policy
value_lr: 1e-4
kl_coeff: 0.001
gamma: 1.0
lmbda: 1.0
loss:
  _component_: torchtune.rlhf.loss.PPOLoss
  epsilon: 0.2

optimizer:
  _component_: torch.optim.AdamW
  lr: 1e-6
  weight_decay: 0.0
lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 20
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
