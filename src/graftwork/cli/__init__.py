"""The graftwork command."""
