# @package _global_
# Prompts with images, in about twenty minutes on two CPU cores. Without a data.path, they ask about
# charts and pages that specflow draws.
defaults:
  - override /target: smolvlm_256m
  - override /data: own_prompts
  - override /draft: eagle3

data:
  own_images: 1
  max_samples: 330
  max_length: 512
  held_out: 32
  validation: 16
generate:
  max_new_tokens: 96
  held_out_tokens: 48
  batch_size: 96
draft:
  vocab_size: 2048
train:
  epochs: 4
  batch_tokens: 1536
