"""From a model's files to a plan: compiling, tuning, and benchmarking a GPU against the CPU."""
