task: rollout_sums
custom_dataset: !function data.pairs
training_split: train
fewshot_split: train
test_split: test
num_fewshot: 3
output_type: generate_until
doc_to_text: "{{a}} + {{b}} ="
doc_to_target: "{{a + b}}"
generation_kwargs:
  until: ["\n"]
  max_gen_toks: 8
filter_list:
  - name: number
    filter:
      - function: remove_whitespace
      - function: take_first
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
metadata:
  version: 1
