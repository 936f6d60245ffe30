"""What crosses the wire: topics, encodings, outcomes and the status. Daemon and client share it."""
