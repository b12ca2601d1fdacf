# @package _global_
# Qwen3-VL-8B-Instruct on chats with images, with llama3_eagle3's recipe and devices.
defaults:
  - llama3_eagle3
  - override /target: qwen3_vl_8b
  - override /data: llava_instruct
