"""Operators that several formats have, built from several operations of the graph."""
