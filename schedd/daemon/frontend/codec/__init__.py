"""The codec process, which converts images and large JSON off the event loop."""
