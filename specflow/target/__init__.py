"""The target LLM: its config, family, tokenizer, embedding and head. `runtime` runs it."""
