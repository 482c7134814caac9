"""Kernels for the CPU, which numba compiles on first use. kernels/self_check.py says whether they can run.

Only this package imports numba, and it is imported only where it is used: a GPU needs none of it.
"""
