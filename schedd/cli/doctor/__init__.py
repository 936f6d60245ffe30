"""`schedd doctor`: each module checks one thing, and `examination` runs them. Nothing changes."""
