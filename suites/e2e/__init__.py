"""A served model."""
