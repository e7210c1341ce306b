"""Passes that turn a torch.fx graph into programs for the native executor."""
