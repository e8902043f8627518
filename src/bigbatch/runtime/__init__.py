"""Execution details that affect only speed: devices, precision, memory, CUDA graphs, compilation and ranks.

Eager float32 execution is the reference for every optimization.
"""
