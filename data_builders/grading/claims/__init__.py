"""Grading a long reply claim by claim."""
