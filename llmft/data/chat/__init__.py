"""Conversations: their messages, the chat template, and which of its tokens are answers."""
