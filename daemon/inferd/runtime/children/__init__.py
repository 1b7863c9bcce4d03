"""The code of the daemon's other processes. The front starts it with `python -m`, and never imports it."""
