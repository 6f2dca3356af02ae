"""Calibration, evaluation and tuning spread over a Ray cluster."""

from quaver.cluster.jobs import collect_statistics, evaluate, tune

__all__ = ["collect_statistics", "evaluate", "tune"]
