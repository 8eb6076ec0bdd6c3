"""Calls that are like an earlier one, as those of a model's layers are, are replayed and not interpreted."""
