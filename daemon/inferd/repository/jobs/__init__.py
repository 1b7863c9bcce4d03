"""The work that needs a compiler: loading, tuning, and trying a device. It runs in one queue, one job at a time."""
