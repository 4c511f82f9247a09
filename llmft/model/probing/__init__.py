"""A tiny random copy of the model, on which optimisations and layouts are checked before any weights load."""
