# DFlash, which drafts a whole block of tokens in one pass.
defaults:
  - /defaults/dflash@_here_
