"""`schedd reload`."""
