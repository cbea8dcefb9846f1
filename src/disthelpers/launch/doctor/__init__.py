"""Finds the bad node or setting: each node's agent gathers `facts`, and the checks compare them."""
