# DFlash for short runs: first weights that are fitted to copy, and most anchors of a short block.
defaults:
  - /defaults/dflash@_here_
  - _self_

copy_range: 1500
block_size: 4
anchor_share: 0.9
slot_decay: 2
