"""The extreme eigenvalues of the Hessian."""

from functools import partial
from typing import Literal

from torch import Tensor

from bigbatch.core.errors import BigbatchError, make_unknown_name_error
from bigbatch.core.record import Array
from bigbatch.measure import lanczos
from bigbatch.measure.adam import AdamLike, compute_preconditioner
from bigbatch.measure.objective import Objective, require_objective
from bigbatch.measure.result import Measurement, Vectors, require_integer, require_positive
from bigbatch.measure.vectors import dot
from bigbatch.runtime import distributed
from bigbatch.runtime.memory import get_available_bytes
from bigbatch.runtime.progress import show_progress

_DEFAULT_WORKSPACE_BYTES = 2 << 30


class Eigenvalues(Measurement):
    """
    Attributes:
        values: In descending order, or ascending for `bottom`.
        residuals: |Hv - λv| for each pair. The Hessian has an eigenvalue within this distance of each value.
        vectors: One flat unit vector in each row. If `preconditioned`, they are those of P^(-1/2) H P^(-1/2).
        stability_limit: The top eigenvalue above which Adam is unstable, if its learning rate was given.
        memory: The bytes allocated for the Lanczos basis.
    """

    values: Array
    residuals: Array
    vectors: Vectors
    which: Literal["top", "bottom"]
    converged: bool
    tolerance: float
    products: int
    memory: int
    preconditioned: bool = False
    stability_limit: float | None = None
    sampling_errors: Array | None = None

    @property
    def value(self) -> float:
        return float(self.values[0])


def eigenvalues(
    objective: Objective,
    k: int = 1,
    *,
    which: Literal["top", "bottom"] = "top",
    adam: AdamLike | None = None,
    tolerance: float = 0.01,
    max_products: int | None = None,
    memory: int | None = None,
) -> Eigenvalues:
    """The `k` algebraically largest, or smallest, eigenvalues of the Hessian, with their vectors and residuals.

    Args:
        adam: A torch Adam or AdamW, its second moments by parameter name, or an `AdamState`. The eigenvalues are
            then those of P⁻¹H, which determine whether Adam is stable.
        tolerance: Stop when each residual is within this fraction of its eigenvalue.
        max_products: The maximum number of Hessian-vector products. By default 200 + 30 k.
        memory: Bytes for the Lanczos basis, which restarts when full. By default 2 GiB, or k + 4 vectors if more.

    Example:
        >>> import torch
        >>> objective = Objective(torch.nn.Linear(4, 3), (torch.randn(100, 4), torch.randint(3, (100,))))
        >>> eigenvalues(objective, k=2).vectors.shape
        (2, 15)
    """
    require_objective(objective)
    require_integer(1, k=k, max_products=max_products, memory=memory)
    require_positive(tolerance=tolerance)
    if which not in ("top", "bottom"):
        raise make_unknown_name_error("value of which", which, ["top", "bottom"])
    if k > objective.dimension:
        raise BigbatchError(f"k = {k:,} exceeds the model's {objective.dimension:,} trainable weights.")
    get_cost = objective.meter.start_interval()
    workspace = _allocate_workspace(objective, k, memory)
    scale, stability_limit = (None, None) if adam is None else compute_preconditioner(objective, adam)
    sign = 1 if which == "top" else -1

    def apply_scaled(hvp: lanczos.Operator, vector: Tensor) -> Tensor:
        return (hvp(vector) if scale is None else hvp(scale * vector).mul_(scale)).mul_(sign)

    with show_progress("Eigenvalues", 10 + 5 * k) as advance:
        hessian = objective.hessian()

        def apply_operator(vector: Tensor) -> Tensor:
            advance(1)
            return apply_scaled(hessian, vector)

        draw_vector, max_products = partial(objective.normal, "lanczos"), max_products or 200 + 30 * k
        result = lanczos.find_top_eigenpairs(
            apply_operator, draw_vector, k, workspace=workspace, tolerance=tolerance, max_products=max_products
        )
    errors = objective.sampling_error(
        lambda fold: [dot(vector, apply_scaled(fold.hvp, vector)) for vector in result.vectors], fitted=result.values
    )
    return Eigenvalues(
        values=sign * result.values,
        residuals=result.residuals,
        vectors=result.vectors.cpu().numpy(),
        which=which,
        converged=result.converged,
        tolerance=tolerance,
        products=result.products,
        memory=workspace.nbytes,
        preconditioned=adam is not None,
        stability_limit=stability_limit,
        sampling_errors=errors,
        sampling_error=None if errors is None else errors[0],
        settings=objective.settings,
        cost=get_cost(),
    )


def _allocate_workspace(objective: Objective, k: int, memory: int | None) -> Tensor:
    vector_bytes, free_bytes = (
        objective.weights.nbytes,
        distributed.broadcast_object(get_available_bytes(objective.device)),
    )
    min_bytes = (k + 4) * vector_bytes
    if min_bytes + k * vector_bytes > free_bytes or (memory is not None and memory < min_bytes):
        raise BigbatchError(
            f"k = {k:,} needs {min_bytes:,} bytes for its Lanczos vectors, but only "
            f"{min(memory or free_bytes, free_bytes):,} are available. Reduce k, or increase memory."
        )
    max_bytes = max(min_bytes, min(memory or _DEFAULT_WORKSPACE_BYTES, free_bytes // 3))
    return objective.weights.new_empty(min(max_bytes // vector_bytes, 2 * k + 20), objective.dimension)
