# P-EAGLE: EAGLE-3 that drafts all its tokens in one pass.
defaults:
  - /defaults/peagle@_here_
