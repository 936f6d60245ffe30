"""`schedd device`."""
