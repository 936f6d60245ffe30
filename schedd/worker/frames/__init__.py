"""Makes camera frames into a model's inputs, on the device and within the job."""
