# DFlash2 for short runs: first weights that are fitted to copy, and a short block. It has fewer
# anchors than dflash_copying, as each guess is over the target's whole vocabulary.
defaults:
  - /defaults/dflash2@_here_
  - _self_

copy_range: 1500
block_size: 4
anchor_share: 0.3
slot_decay: 2
selector_rank: 64
