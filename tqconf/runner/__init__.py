"""Starting a run of the cases, in this process or in another, for the commands."""
