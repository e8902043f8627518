"""Measurements of any PyTorch model. Each is a function of an `Objective`, and returns a record."""

from bigbatch.measure.adam import AdamState
from bigbatch.measure.comparison import Comparison, Profile, compare
from bigbatch.measure.hessian import Eigenvalues, eigenvalues
from bigbatch.measure.landscape import Distance, Path, Surface, distance, line, path, plane, surface
from bigbatch.measure.noise import NoiseCurve, NoiseScale, noise_curve, noise_scale
from bigbatch.measure.objective import Objective
from bigbatch.measure.requests import ObjectiveOptions, Request, parse_request
from bigbatch.measure.sharpnesses import AdaptiveSharpness, Sharpness, adaptive_sharpness, sharpness
from bigbatch.measure.spectrum import Density, Trace, density, trace

__all__ = [
    "AdamState",
    "AdaptiveSharpness",
    "Comparison",
    "Density",
    "Distance",
    "Eigenvalues",
    "NoiseCurve",
    "NoiseScale",
    "Objective",
    "ObjectiveOptions",
    "Path",
    "Profile",
    "Request",
    "Sharpness",
    "Surface",
    "Trace",
    "adaptive_sharpness",
    "compare",
    "density",
    "distance",
    "eigenvalues",
    "line",
    "noise_curve",
    "noise_scale",
    "parse_request",
    "path",
    "plane",
    "sharpness",
    "surface",
    "trace",
]
