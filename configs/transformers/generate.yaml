# Any supported transformers causal language model, by its name on the hub or its folder.
#
#   rollout run generate --config transformers/generate model.name=distilbert/distilgpt2

model:
  _component_: rollout.hub.transformers_model
  name: HuggingFaceTB/SmolLM2-135M-Instruct

tokenizer:
  _component_: rollout.hub.tokenizer
  name: ${model.name}

dataset:
  source: null  # the bundled prompts; else a file, or a name on the hub
  column: prompt
  chat: auto  # true if the tokenizer has a chat template

n: 1
seed: 0
temperature: 0.7
max_generated_tokens: 128
stop_token_ids: null  # the tokenizer's
guidance_scale: 1.0
stream: false  # print the samples as they are written

engine:
  layout: auto
  max_batch_size: null
  max_cache_tokens: null
  draft: null  # lookup, or a smaller model
  compile: false

device: auto
dtype: fp32

output_dir: null  # a new, dated folder under outputs/
resume_from_checkpoint: false

metric_logger: null  # a text file in logs/. Or one of torchtune's, such as WandBLogger
