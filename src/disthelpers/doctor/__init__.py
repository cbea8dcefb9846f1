"""Finds the bad node or setting: each node gathers `facts`, and the `checks` compare them."""
