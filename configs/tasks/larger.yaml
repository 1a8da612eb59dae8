task: rollout_larger
custom_dataset: !function data.pairs
training_split: train
fewshot_split: train
test_split: test
num_fewshot: 3
output_type: multiple_choice
doc_to_text: "The larger of {{a}} and {{b}} is"
doc_to_choice: "{{[a | string, b | string]}}"
doc_to_target: "{{0 if a > b else 1}}"
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
metadata:
  version: 1
