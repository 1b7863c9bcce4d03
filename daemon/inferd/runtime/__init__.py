"""The executor, which runs a plan's steps on their drivers."""
