"""From a model's config to an engine with weights. `train`, `plan`, `verify`, `eval` and `generate` share it."""
