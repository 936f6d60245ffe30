"""Gathers what admission needs, from the device or from records, and asks it."""
