"""The recipes, learners, evaluator and report sections of each task."""
