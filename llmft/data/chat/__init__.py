"""Normalises conversations, renders them with the chat template, and finds the answers in the rendered text."""
