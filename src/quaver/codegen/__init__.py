"""Generates machine code for graphs."""
