"""The rules behind the graders `match` and `numeric`. They need no model."""
