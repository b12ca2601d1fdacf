# eagle3_copying with a narrow MLP, so that a CPU can train it for a wide target.
defaults:
  - eagle3_copying
  - _self_

intermediate_size: 1024
