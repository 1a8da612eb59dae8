# SmolLM2-135M-Instruct learns through an agent on OpenAI's client. It needs the extra agents.
#
#   rollout run grpo --config smollm2/grpo_openai

policy_model:
  _component_: rollout.hub.transformers_model
  name: HuggingFaceTB/SmolLM2-135M-Instruct

tokenizer:
  _component_: rollout.hub.tokenizer
  name: ${policy_model.name}

dataset:
  source: rollout://two_tools.jsonl  # word problems that need a sum or a product

agent:
  _component_: rollout.configs.openai_agent.solve  # the number that it returns is the reward

# This model's own template has no tools. Ours puts the examples before each prompt.
chat_template: rollout://tools.jinja
chat_template_kwargs:
  examples:
    - {role: user, content: "A pond has 274 fish and gets 59 more. How many are in it?"}
    - {role: assistant, tool_calls: [{function: {name: add, arguments: {a: 274, b: 59}}}]}
    - {role: tool, content: "333"}
    - {role: assistant, content: "It is 333."}
    - {role: user, content: "A crate holds 148 pears. How many are in 37 crates?"}
    - {role: assistant, tool_calls: [{function: {name: multiply, arguments: {a: 148, b: 37}}}]}
    - {role: tool, content: "5476"}
    - {role: assistant, content: "It is 5476."}

seed: 0
max_steps: 20
batch_size: 12  # prompts a step
n: 6  # episodes a prompt
max_generated_tokens: 48  # of each call
temperature: 1.0

optimizer:
  _component_: torch.optim.AdamW
  lr: 1e-5
  weight_decay: 0.0
clip_grad_norm: 1.0

eval:
  holdout: 48

device: auto
dtype: fp32

output_dir: null  # a new, dated folder under outputs/
keep_checkpoints: 1
