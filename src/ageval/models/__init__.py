"""Where replies come from: a live model through LiteLLM, a response script, or a recording."""
