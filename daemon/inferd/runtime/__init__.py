"""Runs plans: in one process through `executor`, and for the daemon in compiler and worker processes."""
