"""`schedd bench`: schedd and the other ways to share a GPU, measured in the same run."""
