# SmolLM2-135M-Instruct on three small bundled tasks. It needs pip install 'rollout[eval]'.
#
#   rollout run eleuther_eval --config smollm2/eleuther_eval
#   rollout run eleuther_eval --config smollm2/eleuther_eval tasks=[gsm8k] limit=100

model:
  _component_: rollout.hub.transformers_model
  name: HuggingFaceTB/SmolLM2-135M-Instruct

tokenizer:
  _component_: rollout.hub.tokenizer
  name: ${model.name}

tasks: [rollout_sums, rollout_larger, rollout_prompts]
include_path: null  # a folder of your own tasks
limit: null
num_fewshot: null  # each task's own
apply_chat_template: false

seed: 1234  # the harness's own, so the same examples are drawn for few-shot prompts
batch_size: null

device: auto
dtype: fp32

output_dir: null  # a new, dated folder under outputs/

metric_logger: null  # a text file in logs/. Or one of torchtune's, such as WandBLogger
