# @package _global_
# About an hour on two CPU cores. Give it 4,200 prompts or more, with data.path=FILE.
defaults:
  - override /target: smollm2_135m
  - override /trainer: ddp

data:
  path: ???
  max_samples: 4192
  max_length: 384
  held_out: 64
  validation: 32
generate:
  max_new_tokens: 128
  batch_size: 176
  shard_rows: 1024
  devices: 2
draft:
  vocab_size: 8192
train:
  epochs: 3
  batch_tokens: 4096
  lr: 5e-3
trainer:
  devices: 2
