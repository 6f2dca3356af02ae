"""Finds faster schedules for a model's kernels by measuring them. See docs/tuning.md."""

from quaver.tune.tasks import Task, extract_tasks
from quaver.tune.tuner import Outcome, TaskOutcome, tune

__all__ = ["Outcome", "Task", "TaskOutcome", "extract_tasks", "tune"]
