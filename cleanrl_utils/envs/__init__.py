"""Simulator adapters and our own environments."""
