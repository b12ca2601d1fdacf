# @package _global_
# Llama-3.3-70B-Instruct, for nodes with eight GPUs of 80 GB: in training, four hold the target.
defaults:
  - llama3_eagle3
  - override /target: llama3_70b

generate:
  mode: hybrid
  cache_gb: 2000
  storage: fp8
