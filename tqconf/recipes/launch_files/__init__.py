"""Read the files that people start servers with, and write changes back in their form. Nothing in them is ever run.

Each format has a module that returns the servers which it finds, as words that know where they are written.
`launch.py` makes a recipe of one of them, and `tqconf/recipes/recipe_files.py` is the way in.
"""
