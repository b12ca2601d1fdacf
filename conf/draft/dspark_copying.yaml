# DSpark for short runs: first weights that are fitted to copy, and every anchor of a short block.
defaults:
  - /defaults/dspark@_here_
  - _self_

copy_range: 1500
block_size: 3
anchor_share: 1
markov_rank: 128
confidence_weight: 0.2
