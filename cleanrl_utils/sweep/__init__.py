"""The parts of the launcher: jobs, the two executors and the live view."""
