"""The nearest-neighbour detector."""
