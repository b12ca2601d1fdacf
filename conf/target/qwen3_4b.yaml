path: Qwen/Qwen3-4B
template_options:
  enable_thinking: false  # serve the draft in the mode that it is trained for
default_options: [enable_thinking]  # a logged request keeps its own
