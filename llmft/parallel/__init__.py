"""Lays a model out over the ranks."""
