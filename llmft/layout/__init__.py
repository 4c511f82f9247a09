"""Turns a model's config into an engine with weights, for `train`, `plan`, `verify`, `eval` and `generate`.

`model_spec.py` decides what follows from the config, and `blueprint.py` builds that model on the meta device.
`placer.py` places it on the ranks, and `parallelism.py` applies the placement. `engine_loader.py` runs these steps.
"""
