"""`schedd init`: `wishes` reads the options, `workloads` and `machine` choose, `writing` writes."""
