# A smaller LLM as the draft, named by draft.path. Nothing is trained.
defaults:
  - /defaults/model@_here_
