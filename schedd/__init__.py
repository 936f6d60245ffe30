"""schedd lets a robot's models share one GPU and keep their deadlines."""
