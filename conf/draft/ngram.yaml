# Drafts by looking up n-grams in the text so far. Nothing is trained.
defaults:
  - /defaults/ngram@_here_
