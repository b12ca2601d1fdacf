path: HuggingFaceTB/SmolVLM-256M-Instruct
image_options:
  do_image_splitting: false  # an image is then 64 tokens; in tiles, it is up to 1,088
vllm_args:
  model_impl: transformers  # vLLM's own class for this model gives a draft no hidden states
