"""What a cache type costs a real model in quality, against its unquantized control."""
