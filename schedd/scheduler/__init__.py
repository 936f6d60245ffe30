"""Queues jobs and carries out a policy. Clock and executors are handed in, so it simulates too."""
