"""The GPU path: contexts, graph capture, gates and host-side pausing."""
