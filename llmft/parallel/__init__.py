"""Splits a model over the ranks, with FSDP and with tensor, pipeline and context parallelism."""
