"""Runs a model on a microbatch, with packed attention, a chunked head, grouped experts and fused kernels."""
