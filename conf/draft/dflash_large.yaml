# The shape of z-lab's drafts for 8B targets.
defaults:
  - /defaults/dflash@_here_
  - _self_

num_layers: 5
block_size: 16
slot_decay: 7
anchor_share: 0.125
