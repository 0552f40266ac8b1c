"""Store and decode, one call at a time."""
