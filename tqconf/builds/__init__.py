"""Installing, patching and searching builds: the logic of `matrix` and `bisect`."""
