"""How to start a server: a program, a model, flags and environment. docs/recipes.md has the format."""
