"""The hooks on process groups, collectives and DDP."""
