"""Captures the forward method of a module as a graph, and says when that graph still holds."""
