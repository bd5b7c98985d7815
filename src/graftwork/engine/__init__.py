"""The verbs that every training loop is made of."""
