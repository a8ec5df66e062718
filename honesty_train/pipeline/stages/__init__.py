"""The stages that a recipe becomes."""
