"""Which versions are served: following the model directory, and loading, tuning and retiring what is in it."""
