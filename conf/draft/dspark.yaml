# DSpark: DFlash with a bias from the token before each guess.
defaults:
  - /defaults/dspark@_here_
