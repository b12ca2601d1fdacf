path: Qwen/Qwen3-VL-8B-Instruct
image_options:
  # These are areas in pixels, and a token covers 32 x 32. So an image is 64 to 1,024 tokens, where
  # the model's own limit is 16,384.
  size: {shortest_edge: 65536, longest_edge: 1048576}
