"""Scores, and fidelity against the float model."""
