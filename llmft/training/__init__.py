"""The one training loop, the tasks that it runs, and their hooks."""
