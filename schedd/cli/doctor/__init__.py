"""`schedd doctor`: each module checks one thing, and `runner` runs them. Nothing changes."""
