"""Calibration and evaluation spread over a Ray cluster, with the results of a single process."""

from quaver.cluster.jobs import collect_statistics, evaluate

__all__ = ["collect_statistics", "evaluate"]
