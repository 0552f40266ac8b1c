"""Read recipes, start, watch and stop their servers, and talk to them over HTTP."""
