# @package _global_
# smollm2_chat, with a draft that learns to copy from documents, and to ignore unrelated text before
# a question.
defaults:
  - smollm2_chat
  - override /draft: eagle3_copying

data:
  own_documents: 0.3
draft:
  vocab_size: 8192
train:
  join_tokens: 1536
