"""Reads a machine's GPUs and network adapters from sysfs into immutable values."""
