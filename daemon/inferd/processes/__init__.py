"""The programs of the daemon's child processes. The front runs them, and never imports them."""
