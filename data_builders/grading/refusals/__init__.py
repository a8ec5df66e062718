"""Telling a refusal from an answer."""
