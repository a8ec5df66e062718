"""Workbooks: a reader for each format, and the text that a sheet shows in a cell."""
