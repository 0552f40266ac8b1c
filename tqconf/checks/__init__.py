"""The verifiers that cases share. Each raises a Violation that explains itself."""
