"""Synthetic tasks that test what a position encoding can do."""

from nanocope.tasks.synthetic import open_task as open_task
