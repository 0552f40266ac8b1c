"""What is asked of a subject: requirements, known faults, needs, architectures, models, floors and protocols."""
