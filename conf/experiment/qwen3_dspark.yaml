# @package _global_
# DSpark for Qwen3-8B, with qwen3_dflash's data, layers and devices.
defaults:
  - qwen3_dflash
  - override /draft: dspark_large

eval:
  num_draft_tokens: 7
