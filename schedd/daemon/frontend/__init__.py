"""The front ends: how requests come in, become jobs, and are answered."""
