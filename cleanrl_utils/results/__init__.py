"""The parts of the comparison: reading runs, choosing them, statistics, tables and plots."""
