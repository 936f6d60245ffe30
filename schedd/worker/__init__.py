"""Worker processes: they own the device contexts, and only execute what the daemon decides."""
