"""Runs schedd against itself: a daemon, models and traffic for the demo and for measurements."""
