"""Ways to split a device: MIG instances, green contexts and CPU core sets."""
