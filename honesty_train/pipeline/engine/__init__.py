"""Stages, their fingerprints and their locks. Nothing here knows a recipe."""
