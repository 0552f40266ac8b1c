"""Timing a server, and deciding whether it is fast enough."""
