"""From a recipe to a task: the only place that knows the build order."""
