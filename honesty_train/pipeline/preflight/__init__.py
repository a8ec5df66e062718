"""What can be found out before a run: its faults and its cost."""
