"""Watches training itself: weights, batches, losses, samplers and pace."""
