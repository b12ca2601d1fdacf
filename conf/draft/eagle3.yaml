# EAGLE-3, the default draft.
defaults:
  - /defaults/eagle3@_here_
