# @package _global_
# DSpark for Llama-3.1-8B-Instruct, with llama3_eagle3's data and devices. It has the sizes of DeepSpec's drafts.
defaults:
  - llama3_eagle3
  - override /draft: dspark

draft:
  layer_ids: [2, 9, 16, 23, 30]
  num_layers: 5
  block_size: 7
  anchor_share: 0.25
train:
  epochs: 6
