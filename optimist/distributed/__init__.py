"""Devices, launching processes, collectives and strategies."""
