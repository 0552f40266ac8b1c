"""One module for each fault, named after its slug. It has one test, and its docstring heads the script."""
