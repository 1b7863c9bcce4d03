"""Puts the daemon's parts together, admits requests and counts them. It knows no protocol."""
