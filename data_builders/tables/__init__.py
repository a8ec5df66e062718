"""Rows from files, folders and the Hub. What a column means is for the caller to say."""
