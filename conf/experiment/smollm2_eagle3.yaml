# @package _global_
# The demo: about a quarter of an hour on two CPU cores, with no data set. Beside short chats, its
# draft learns to copy from documents, and to ignore unrelated text before a question.
defaults:
  - smollm2_chat
  - override /draft: eagle3_copying

data:
  own_documents: 0.3
  own_openings:
    - ""
    - Write a Python function
    - What is
    - Write a short
    - Solve this problem.
    - Explain
    - ""
    - Write a program
    - Why
    - Give me a list of
    - "Word problem:"
    - How
    - Describe
    - Who
    - Imagine
    - If
draft:
  vocab_size: 8192
train:
  join_tokens: 1536
  text_share: 0.5
