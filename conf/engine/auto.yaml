# vLLM where it is installed, and otherwise the built-in decoder.
defaults:
  - /defaults/auto@_here_
