"""Reads the environment into an immutable description of the job."""

from .discovery import current_job, discover
from .model import Job, Node, known_nodes, known_slots

__all__ = ["Job", "Node", "current_job", "discover", "known_nodes", "known_slots"]
