# @package _global_
# DSpark for Qwen3-8B, with qwen3_eagle3's data and devices. It has the sizes of DeepSpec's drafts.
defaults:
  - qwen3_eagle3
  - override /draft: dspark

draft:
  layer_ids: [2, 10, 18, 26, 34]
  num_layers: 5
  block_size: 7
  anchor_share: 0.25
train:
  epochs: 6
