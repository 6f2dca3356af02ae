"""Graph rewrites: simplification, conversion to integers, and preparation for code generation."""
