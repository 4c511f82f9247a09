"""Keeps tokenised examples on disk, in a cache that runs and ranks share."""
