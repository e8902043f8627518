import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


@pytest.fixture
def data():
    return torch.randn(64, 4), torch.randint(3, (64,))


@pytest.fixture
def mlp():
    def build_mlp(*middle_layers, hidden=5):
        return nn.Sequential(nn.Linear(4, hidden), *middle_layers, nn.Tanh(), nn.Linear(hidden, 3))

    return build_mlp


@pytest.fixture
def compute_reference():
    """The loss, gradient and dense Hessian of `compute_loss(model)` in float64, by autograd on a copy of the model."""

    def compute_derivatives(model, compute_loss):
        model = copy.deepcopy(model).double()
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

        def compute_gradient(output, **options):
            gradients = torch.autograd.grad(output, parameters, materialize_grads=True, **options)
            return torch.cat([gradient.flatten() for gradient in gradients])

        with sdpa_kernel(SDPBackend.MATH):
            loss = compute_loss(model)
            gradient = compute_gradient(loss, create_graph=True)
            hessian = torch.stack([compute_gradient(entry, retain_graph=True) for entry in gradient])
            return loss.item(), gradient.detach(), hessian

    return compute_derivatives


@pytest.fixture
def assert_matches_reference():
    def assert_matches(objective, reference):
        loss, gradient, hessian = reference
        vector = torch.randn(len(gradient), dtype=torch.float64)
        assert objective.loss() == pytest.approx(loss, rel=1e-5)
        assert (objective.gradient() - gradient).norm() <= 2e-5 * gradient.norm()
        for hvp in objective.hvp, objective.hessian():
            assert (hvp(vector.to(objective.weights)) - hessian @ vector).norm() <= 5e-5 * (hessian @ vector).norm()
        block = torch.stack([vector, vector.cos()])
        assert (objective.hessian()(block.to(objective.weights)) - block @ hessian).norm() <= 5e-5 * (
            block @ hessian
        ).norm()

    return assert_matches


@pytest.fixture
def build_quadratic():
    """An Objective whose loss is w'Hw / 2 + b'w, at the given weights. A 1-D `hessian` is the diagonal of H."""
    from bigbatch import Objective

    def build_objective(hessian, weights, linear_term=0.0):
        multiply = torch.mul if hessian.ndim == 1 else torch.matmul

        def compute_loss(model, batch):
            return model[0] @ multiply(hessian, model[0]) / 2 + (linear_term * model[0]).sum()

        return Objective(nn.ParameterList([weights]), (torch.zeros(2, 1),), loss=compute_loss)

    return build_objective
