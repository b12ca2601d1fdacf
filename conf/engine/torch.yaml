# specflow's built-in decoder.
defaults:
  - /defaults/torch@_here_
