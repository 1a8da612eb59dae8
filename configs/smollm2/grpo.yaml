# SmolLM2-135M learns to continue neutral openings with positive text. It needs no GPU and no login.
#
#   rollout run grpo --config smollm2/grpo

policy_model:
  _component_: rollout.hub.transformers_model  # or rollout.hub.torchtune_model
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
max_steps: 24
batch_size: 4  # prompts a step
n: 8  # samples a prompt
max_generated_tokens: 24
temperature: 1.0

kl_coeff: 0.04  # at 0, no reference is loaded
max_kl: null
algorithm: grpo  # or dr_grpo, dapo, gspo, cispo, rloo, reinforce_pp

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

metric_logger: null  # a text file in logs/. Or one of torchtune's, such as WandBLogger
