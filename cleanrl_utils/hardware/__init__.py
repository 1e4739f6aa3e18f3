"""Cores, devices, compiling, the processes of a run, and OpenGL."""
