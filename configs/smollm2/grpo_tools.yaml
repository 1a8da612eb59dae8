# SmolLM2-135M learns to solve word problems with a calculator. It needs no GPU and no login.
#
#   rollout run grpo --config smollm2/grpo_tools

policy_model:
  _component_: rollout.hub.transformers_model
  name: HuggingFaceTB/SmolLM2-135M

tokenizer:
  _component_: rollout.hub.tokenizer
  name: ${policy_model.name}

dataset:
  source: rollout://arithmetic.jsonl  # each prompt starts with the same three solved problems
  column: prompt

environment:
  _component_: rollout.tools.calculator
stop_strings: ["]", "\n"]  # the end of a call, and of the answer
max_turns: 2
environment_timeout: 10

rewards:
  - _component_: rollout.rewards.exact_answer  # of the policy's last turn
    name: correct

seed: 0
max_steps: 20
batch_size: 8  # prompts a step
n: 6  # samples a prompt
max_generated_tokens: 36  # with the calculator's
temperature: 1.0

kl_coeff: 0.0
algorithm: grpo  # or dr_grpo, dapo, gspo, cispo, rloo, reinforce_pp

optimizer:
  _component_: torch.optim.AdamW
  lr: 2e-5
  weight_decay: 0.0
clip_grad_norm: 1.0

eval:
  holdout: 28
  every_n_steps: 10

device: auto
dtype: fp32

output_dir: null  # a new, dated folder under outputs/
resume_from_checkpoint: false
save_every_n_steps: 10
keep_checkpoints: 1

metric_logger: null  # a text file in logs/. Or one of torchtune's, such as WandBLogger
