"""EAGLE-3: a small decoder that reads the target's states, and guesses one token at a time."""
