"""Turns a container request and a node's hardware into a runtime's command lines."""
