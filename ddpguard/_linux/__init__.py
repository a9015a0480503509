"""Wraps what the guard needs from Linux: processes, sockets, threads and descriptors."""
