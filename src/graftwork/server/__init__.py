"""The OpenAI and Tinker APIs over one host. The model runs on the main thread, and HTTP on another."""
