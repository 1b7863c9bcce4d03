"""Runs a lowered graph on a device: its buffers, its compiled programs and its launches."""
