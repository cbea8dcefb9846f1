"""Finds the cause of a failure in the evidence. Everything here is a pure function."""
