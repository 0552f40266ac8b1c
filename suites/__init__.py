"""The conformance cases. Each cites one requirement of `fixtures/requirements.yaml`."""
