"""Augmentation, mixing and gradient methods, for a recipe or a custom training loop."""

from bigbatch.methods.build import adapt_model, build_methods
from bigbatch.methods.method import BackwardFunction, Method, MethodContext, StepPlan

__all__ = ["BackwardFunction", "Method", "MethodContext", "StepPlan", "adapt_model", "build_methods"]
