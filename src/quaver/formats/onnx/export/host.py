"""Emitters for control flow, and for the operators that select or whose sizes depend on data."""
