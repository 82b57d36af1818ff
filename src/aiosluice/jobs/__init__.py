"""Calls that outlive their request."""

from .follower import Follower
from .job import Job

__all__ = ["Follower", "Job"]
