# @package _global_
# SmolLM2-1.7B, end to end in under an hour on two CPU cores. Give it 200 prompts, with
# data.path=FILE. That is far too few for a good draft, and enough to try a target of this width.
defaults:
  - override /draft: eagle3_copying_narrow

target:
  path: HuggingFaceTB/SmolLM2-1.7B-Instruct
data:
  path: ???
  max_samples: 200
  max_length: 256
  held_out: 16
  validation: 0
generate:
  max_new_tokens: 128
  held_out_tokens: 64
  batch_size: 48
draft:
  vocab_size: 4096
train:
  epochs: 2
  batch_tokens: 1536
eval:
  max_prompts: 2
  repeats: 1
