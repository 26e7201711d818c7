"""Watches a whole run, stores what it saw as a report, and compares reports. Imports no torch."""

from devloader.reports.observing import observe_run
from devloader.reports.run import Run

__all__ = ["Run", "observe_run"]
