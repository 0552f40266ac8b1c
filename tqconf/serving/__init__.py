"""Start, watch and stop servers; talk to them; and the canary model that they serve."""
