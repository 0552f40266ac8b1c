"""Scripts that show one fault each with nothing but vLLM, for `tqconf repro SLUG --script FILE`.

`faults/` has a module for each slug, and `parts/` what they share. `assembly` joins them as text, and imports neither.
"""
