"""Make the data that a draft trains on: the target's replies, and its hidden states for them."""
