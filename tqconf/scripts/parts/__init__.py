"""What the scripts share. A script gets only the definitions that it uses, and no docstring of these modules."""
