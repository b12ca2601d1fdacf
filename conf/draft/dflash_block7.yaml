# DFlash at the size of DeepSpec's.
defaults:
  - /defaults/dflash@_here_
  - _self_

num_layers: 5
block_size: 8  # the anchor and 7 guesses; DeepSpec's anchor makes the first guess itself
vocab_size: null
