"""From a graph to a plan: slices, partitioning, and the cache that plans are kept in."""
