"""Reads and checks grammars, and follows them token by token, through llguidance."""
