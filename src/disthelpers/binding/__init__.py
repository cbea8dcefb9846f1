"""Gives each of a node's ranks its own cores: any, or those nearest its GPU."""
