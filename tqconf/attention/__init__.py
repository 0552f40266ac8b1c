"""The drivers of the kernel and engine layers, which stand between a case and a subject, and their checks."""
