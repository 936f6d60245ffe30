"""`schedd submit`: `inputs` reads a job, `sending` runs it, `outputs` shows it."""
