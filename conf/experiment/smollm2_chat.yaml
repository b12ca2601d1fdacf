# @package _global_
# Short chat prompts that the target writes itself. The benchmarks compare drafts on this data.
defaults:
  - override /target: smollm2_135m
  - override /data: own_prompts

data:
  max_samples: 560
  max_length: 512
  held_out: 64
  validation: 16
generate:
  max_new_tokens: 128
  held_out_tokens: 48
  batch_size: 160
draft:
  vocab_size: 4096
train:
  epochs: 2
  batch_tokens: 1536
