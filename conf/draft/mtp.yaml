# The target's own multi-token prediction (MTP) head, fine-tuned.
defaults:
  - /defaults/mtp@_here_
