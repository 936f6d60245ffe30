"""The GPU path: contexts, graph capture, gates and preemption from the host."""
