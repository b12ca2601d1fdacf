# EAGLE-3.1: EAGLE-3 with a norm on each target layer's state, and on each step's output.
defaults:
  - /defaults/eagle3@_here_
  - _self_

fc_norm: true
norm_output: true
