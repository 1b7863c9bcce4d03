"""From a model's files to a plan: compiling, tuning, and the race between the CPU and a GPU."""
