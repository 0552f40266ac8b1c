"""The checks that kernel and engine cases share. Each raises a Violation that explains itself."""
