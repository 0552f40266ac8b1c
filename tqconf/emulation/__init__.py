"""Stand-ins for a GPU: a corrected Triton interpreter, graph record and replay, and cross-compiling."""
