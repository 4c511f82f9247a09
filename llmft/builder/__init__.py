"""From a recipe to a trainer: the only place that knows the build order."""
