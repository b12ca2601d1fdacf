# @package _global_
# About an hour on two CPU cores. Give it 9,600 prompts or more, with data.path=FILE.
defaults:
  - override /target: smollm2_135m
  - override /draft: eagle3_copying
  - override /trainer: ddp

data:
  path: ???
  max_samples: 9600
  max_length: 384
  held_out: 64
  validation: 32
generate:
  max_new_tokens: 128
  batch_size: 176
  shard_rows: 1024
  devices: 2
draft:
  vocab_size: auto
  trained_vocab_size: 8192
train:
  epochs: 2
  batch_tokens: 2048
  lr: 5e-3
  text_share: 0.5
trainer:
  devices: 2
