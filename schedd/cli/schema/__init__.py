"""`schedd schema`."""
