"""The MQTT front end, and the relay process that takes the broker's bulk."""
