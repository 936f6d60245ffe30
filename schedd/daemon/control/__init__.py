"""Finds what the device offers, profiles and admits the workloads, and puts them in force."""
