# Llama 3.2 1B on GSM8K, sized for one 40 GB GPU.
# Its models have been built on the meta device. It has not been run on a GPU, or tuned.
#
#   tune download meta-llama/Llama-3.2-1B-Instruct --output-dir /tmp/Llama-3.2-1B-Instruct
#   rollout run grpo --config llama3_2/grpo

policy_model:
  _component_: torchtune.models.llama3_2.llama3_2_1b

checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: /tmp/Llama-3.2-1B-Instruct
  checkpoint_files: [model.safetensors]
  model_type: LLAMA3_2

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
batch_size: 32  # prompts a step
n: 8  # samples a prompt
ppo_batch_size: 128  # samples an update

kl_coeff: 0.0  # so no reference is loaded
algorithm: grpo  # or dr_grpo, dapo, gspo, cispo, rloo, reinforce_pp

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
