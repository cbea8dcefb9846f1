"""Runs a command again when it fails. The launcher shares the policy."""

from .policy import RetryPolicy

__all__ = ["RetryPolicy"]
