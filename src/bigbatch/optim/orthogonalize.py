"""The polar factor of a matrix, from matrix products alone."""

from itertools import pairwise

import torch
from torch import Tensor

# (a, b, c) of the odd quintics a x + b x^3 + c x^5 from Amsel et al. (2025), The Polar Express. Each is the closest to
# 1 on the interval that the one before leaves, starting from [0.001, 1].
_COEFFICIENTS = (
    (8.28721, -23.59589, 17.30039),
    (4.10706, -2.94785, 0.54484),
    (3.94869, -2.90890, 0.55182),
    (3.31842, -2.48849, 0.51005),
    (2.30065, -1.66890, 0.41881),
)
_SAFETY_FACTOR = 1.01  # the iteration diverges for a singular value that rounding pushes past its interval
_MIN_CPU_PANEL_ROWS, _MIN_ACCELERATOR_PANEL_ROWS, _MAX_PANEL_COUNT = 64, 384, 6


def orthogonalize(matrices: Tensor) -> Tensor:
    """Approximate `U Vᵀ` for each `U S Vᵀ` of `matrices`, of shape (count, rows, columns), by Newton-Schulz iteration.

    A singular value of at least 0.001 times the Frobenius norm ends within 16% of 1. A smaller one is multiplied by
    about 1,000 over that norm, so zero stays zero. The result does not depend on the scale of a matrix.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    # A wide matrix is cheaper to iterate through its Gram matrix, which squares the condition number. So that is
    # recomputed from the iterate before rounding errors can grow.
    is_wide = matrices.shape[2] >= 2 * matrices.shape[1]
    x = _normalize_frobenius(matrices)
    for steps in (_COEFFICIENTS[:2], _COEFFICIENTS[2:]) if is_wide else zip(_COEFFICIENTS):
        gram, product = _multiply_symmetric(x, x.mT), x.new_empty(0)
        for index, (a, b, c) in enumerate(steps, 1):
            factor = _multiply_symmetric(gram, gram, beta=b / _SAFETY_FACTOR**3, alpha=c / _SAFETY_FACTOR**5)
            factor.diagonal(dim1=1, dim2=2).add_(a / _SAFETY_FACTOR)
            product = factor if index == 1 else _multiply_symmetric(factor, product)
            if index < len(steps):
                gram = _multiply_symmetric(_multiply_symmetric(factor, gram), factor)
        x = torch.bmm(product, x, out=torch.empty_like(x))  # keeps the strides, so a transposed input is never copied
    return x


def _multiply_symmetric(left: Tensor, right: Tensor, *, alpha: float = 1, beta: float = 0) -> Tensor:
    """Return `alpha left @ right + beta left`, which must be symmetric, as any polynomial in a Gram matrix is.

    Only the block lower triangle is computed, in k panels of rows, which takes (k + 1) / 2k of the arithmetic.
    """
    count, size, _ = left.shape
    min_rows = _MIN_CPU_PANEL_ROWS if left.is_cpu else _MIN_ACCELERATOR_PANEL_ROWS
    panel_count = min(size // min_rows, _MAX_PANEL_COUNT)
    if panel_count < 2:
        return torch.baddbmm(left[..., :size], left, right, alpha=alpha, beta=beta)
    result = left.new_empty(count, size, size)
    for start, stop in pairwise(size * index // panel_count for index in range(panel_count + 1)):
        rows, panel = left[:, start:stop], result[:, start:stop, :stop]
        torch.baddbmm(rows[..., :stop], rows, right[..., :stop], alpha=alpha, beta=beta, out=panel)
        result[:, :start, start:stop] = panel[..., :start].mT
    return result


def orthogonalize_whitened(matrices: Tensor, covariances: Tensor, *, damping: float) -> Tensor:
    """Orthogonalize in the basis that whitens each input covariance, and map the result back.

    With `L Lᵀ = C / mean(diag C) + damping I`, this is `polar(M L⁻ᵀ) L⁻¹`: the steepest descent direction for a step
    whose size is measured by its effect on inputs of that covariance.
    """
    scales = covariances.diagonal(dim1=1, dim2=2).mean(1).clamp_min(torch.finfo(covariances.dtype).tiny)
    damped = covariances / scales[:, None, None]
    damped.diagonal(dim1=1, dim2=2).add_(damping)
    lower = torch.linalg.cholesky_ex(damped).L
    whitened = torch.linalg.solve_triangular(lower.mT, matrices, upper=True, left=False)
    return torch.linalg.solve_triangular(lower, orthogonalize(whitened), upper=False, left=False)


def _normalize_frobenius(matrices: Tensor) -> Tensor:
    """Scale each matrix to Frobenius norm 1, even if its squares would overflow or underflow. Zero stays zero."""
    tiny = torch.finfo(matrices.dtype).tiny
    max_magnitudes = matrices.amax((1, 2), keepdim=True).maximum(-matrices.amin((1, 2), keepdim=True))
    scaled = matrices / max_magnitudes.clamp_min(tiny)
    return scaled.div_(torch.linalg.matrix_norm(scaled, keepdim=True).clamp_min(tiny))
