"""Optimizers, the factory that builds one from a recipe, and schedules."""
