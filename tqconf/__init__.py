"""The harness of the TurboQuant conformance suite. docs/interface.md says which names are public."""

__version__ = "0.1.0"
