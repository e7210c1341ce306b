"""Helpers that know nothing of plans: text, units, shapes, files, containers and accuracy."""
