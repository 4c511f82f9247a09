"""Reads a file's row as a conversation, a completion or a document."""
