"""The daemon's side of the workers: which processes there are, and keeping them running."""
