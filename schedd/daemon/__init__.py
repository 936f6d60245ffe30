"""The daemon: takes jobs in, asks the policy, drives the workers and answers."""
