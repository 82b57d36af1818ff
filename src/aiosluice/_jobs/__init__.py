"""Calls that outlive their request. They are sent through a handler, and know no HTTP library."""

from .caller import Caller, Owner
from .job import Job
from .tracker import JobTracker

__all__ = ["Caller", "Job", "JobTracker", "Owner"]
