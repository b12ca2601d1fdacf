# @package _global_
# The demo: about a quarter of an hour on two CPU cores, with no data set.
defaults:
  - smollm2_documents

data:
  max_samples: 592
  own_openings:  # for code, arithmetic, facts and stories. With "", the target chooses.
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
  vocab_size: auto
  trained_vocab_size: 8192
train:
  batch_tokens: 768  # a run this short gains more from further steps than from larger ones
  join_tokens: 768
  text_share: 0.5
