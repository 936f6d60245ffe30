"""`schedd soak`: many jobs through a throwaway daemon, under faults, with every answer checked."""
