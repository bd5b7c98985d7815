"""Post-training of dense and Mixture-of-Experts language models."""
