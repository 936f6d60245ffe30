"""The scheduler: `core` decides, as a pure state machine, and `driver` performs its actions."""
