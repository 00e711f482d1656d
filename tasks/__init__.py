"""Synthetic tasks that test what a position encoding can do."""
