"""Turns a user's files into tokenised examples, and decides the order in which they are trained on.

Start at `preparation.py`. A row passes through `readers/`, `rows/`, `chat/` if it is a conversation, and `encode/`, and
its examples end up in `store/`.
"""
