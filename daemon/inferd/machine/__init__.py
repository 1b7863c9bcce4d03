"""What the kernel says about this machine, and about this process's share of it."""
