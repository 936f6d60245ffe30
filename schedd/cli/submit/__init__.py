"""`schedd submit`: `inputs` and `prompts` read a job, `sending` runs it, `outputs` shows it."""
