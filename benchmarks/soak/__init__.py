"""Months of service in minutes: each scenario abuses a real daemon, and returns figures with their bars."""
