# SmolLM2-135M learns to continue neutral openings with positive text. It needs no GPU and no login.
#
#   rollout run ppo --config smollm2/ppo

policy_model:
  _component_: rollout.hub.torchtune_model  # or rollout.hub.transformers_model
  name: HuggingFaceTB/SmolLM2-135M

tokenizer:
  _component_: rollout.hub.tokenizer
  name: ${policy_model.name}

dataset:
  source: rollout://openings.txt  # bundled; else a file, or a name on the hub
  column: prompt

rewards:
  - _component_: rollout.rewards.classifier
    name: sentiment
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: positive

seed: 0
max_steps: 20
batch_size: 32  # prompts a step
ppo_batch_size: 16  # samples an update
ppo_epochs: 1
max_generated_tokens: 24
temperature: 1.0

value_model: null  # a head on the policy
kl_coeff: 0.01
max_kl: null
gamma: 1.0
lmbda: 1.0
loss:
  _component_: torchtune.rlhf.loss.PPOLoss
  epsilon: 0.2
  value_coeff: 0.1
  value_clip_range: 0.2

optimizer:
  _component_: torch.optim.AdamW
  lr: 1e-4
  weight_decay: 0.0
clip_grad_norm: 1.0

eval:
  holdout: 0.25
  limit: 16
  every_n_steps: 10

device: auto
dtype: fp32

output_dir: null  # a new, dated folder under outputs/
resume_from_checkpoint: false
save_every_n_steps: 10
keep_checkpoints: 1

metric_logger:
  _component_: torchtune.training.metric_logging.DiskLogger
