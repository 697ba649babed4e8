"""Recipes, the training loop and cross-validation, which all tasks share."""
