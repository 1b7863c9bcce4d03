"""What the files beside a model say about it: Triton's configuration, and the labels of its outputs."""
