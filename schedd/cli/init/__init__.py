"""`schedd init`: from `options`, `workloads` and `machine` make tables for `generate` to save."""
