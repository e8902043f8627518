"""Spending a budget on trials: the listed candidates first, and then a Gaussian process's proposals."""
