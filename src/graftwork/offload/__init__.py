"""Runs a model that is larger than the device's memory, by reading its frozen weights as each layer needs them."""
