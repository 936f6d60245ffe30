"""Splits a GPU into MIG instances.

`gpu` reads a `state`, `planner` turns it and the config into `steps`, and `apply` performs them.
"""
