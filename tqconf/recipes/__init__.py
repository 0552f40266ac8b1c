"""A user's launch file: reading it, changing it, and what a run of it leaves open."""
