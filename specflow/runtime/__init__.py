"""Running a target: its forward passes, and a KV cache that can roll back."""
