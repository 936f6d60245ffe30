"""`schedd trace`: `recording` fetches the journal, `spans` reads it, `chrome` draws it."""
