"""A task turns a client's bytes into an answer, by running a version's graphs in a worker."""
