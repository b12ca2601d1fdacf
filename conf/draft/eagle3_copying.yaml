# EAGLE-3 with first weights that are fitted to copy from the last 1,500 tokens or so.
defaults:
  - /defaults/eagle3@_here_
  - _self_

copy_range: 1500
