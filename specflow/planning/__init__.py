"""What a run will cost in time, GPU memory and disk, before it starts. Imports no torch."""
