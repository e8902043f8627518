"""`Recipe.update_batchnorm`, against statistics computed directly from the final weights."""

import pytest
import torch
from factories import make_recipe, make_vector_data
from torch import nn

import bigbatch as bb


def build_model():
    layers = nn.Linear(6, 8), nn.Dropout(0.5), nn.BatchNorm1d(8, momentum=0.01), nn.BatchNorm1d(8), nn.Linear(8, 3)
    model = nn.Sequential(*layers)
    model[3].eval()
    return model


@pytest.mark.parametrize("changes", [{}, {"methods": ["average"]}, {"stop": {"patience": 1, "improvement": 0.9}}])
@pytest.mark.parametrize("is_stream", [False, True])
def test_running_statistics_match_final_weights(changes, is_stream):
    inputs, labels = make_vector_data(1000)
    train = list(zip(inputs.split(300), labels.split(300), strict=True)) if is_stream else (inputs, labels)
    run = bb.train(bb.Task(build_model, train), make_recipe(batch_size=300, epochs=4, update_batchnorm=True, **changes))
    model = run.model.cpu()
    activations = model[0](inputs).detach()
    torch.testing.assert_close(model[2].running_mean, activations.mean(0), rtol=0, atol=1e-5)
    torch.testing.assert_close(model[2].running_var, activations.var(0), rtol=0.02, atol=0)
    assert model[3].running_mean.count_nonzero() == 0  # frozen by the factory
    assert run.metrics["train_loss"] == pytest.approx(nn.functional.cross_entropy(model(inputs), labels).item(), 1e-4)
