# @package _global_
# Qwen3-8B, with llama3_eagle3's data, recipe and devices.
defaults:
  - llama3_eagle3
  - override /target: qwen3_8b
