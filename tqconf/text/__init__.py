"""Text on its way in and out: reading a user's files, and keeping secrets out of all output."""
