"""The account of all the memory that the daemon has promised, and who gets what is left of it. No I/O."""
