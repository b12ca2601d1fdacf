"""Puts a draft where it outlives the store: in a folder, or on the hub. Imports no torch."""
