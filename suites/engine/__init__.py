"""An attention layer under an engine: batches, graphs, workspace and cache planning."""
