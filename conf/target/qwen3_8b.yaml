path: Qwen/Qwen3-8B
template_options:
  enable_thinking: false  # serve the draft in the mode that it is trained for
default_options: [enable_thinking]  # a logged request keeps its own
