"""What every other package stands on: errors, blame, measurements, redaction, user files, GPUs and processes."""
