"""`schedd top`: `watching` scrapes, `figures` does the arithmetic, `view` lays it out."""
