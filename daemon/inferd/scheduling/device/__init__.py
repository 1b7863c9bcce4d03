"""Routing to a GPU: its process, the checks that it has to pass, and the way back to the CPU."""
