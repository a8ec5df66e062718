"""One module for each trainer, imported when a round uses it."""
