"""The code of the daemon's other processes. The front runs it as a program, and never imports it."""
