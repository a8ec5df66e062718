"""A run's model in a form that others load."""
