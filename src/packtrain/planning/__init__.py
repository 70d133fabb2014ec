"""Schedules a run, and estimates its memory, disk space and duration."""
