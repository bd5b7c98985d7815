"""The sections of a recipe, such as `data` and `lora`."""
