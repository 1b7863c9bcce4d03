"""The rewrites and analyses that a graph goes through before it is cut into stages."""
