"""Checks each workflow on a GPU. See `__main__`."""
