# DFlash2: DFlash with convolutions, and a selector among its best guesses.
defaults:
  - /defaults/dflash2@_here_
