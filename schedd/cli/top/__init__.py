"""`schedd top`: `scrape` reads the metrics, `stats` does the arithmetic, `view` lays it out."""
