"""Errors, versioned files, devices and precision."""
