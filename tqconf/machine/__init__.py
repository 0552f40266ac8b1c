"""This machine: its GPUs and their load, its memory, its variables and its processes."""
