# DFlash, which drafts a whole block of tokens in one pass.
defaults:
  - /defaults/dflash@_here_
  - _self_

init_from_target: true
