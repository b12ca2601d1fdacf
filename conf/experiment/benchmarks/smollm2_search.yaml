# @package _global_
# Two minutes of training on one core, to compare recipes. Give it 768 prompts, with data.path=FILE.
defaults:
  - override /target: smollm2_135m

until: train
data:
  max_samples: 768
  max_length: 512
  held_out: 64
  validation: 0
generate:
  max_new_tokens: 128
  batch_size: 176
  shard_rows: 176
  storage: bfloat16
draft:
  vocab_size: 4096
train:
  max_steps: 40
  batch_tokens: 2048
  lr: 8e-3
  precision: float32
