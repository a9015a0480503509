"""The hooks on a rank's set-up, its choice of GPU, its signals and its exit."""
