"""The loss and the accuracy mean what the user's model and criterion mean."""

from functools import partial

import pytest
import torch
from factories import make_recipe, make_task
from torch import nn
from torch.nn import functional as F

import bigbatch as bb
from bigbatch.zoo.criteria import perplexity

TOKENS, LABELS = torch.randint(5, (2, 32, 5), generator=torch.Generator().manual_seed(0))


class Tagger(nn.Embedding):
    def __init__(self, class_dim=-1):
        super().__init__(5, 5)
        self.class_dim = class_dim

    def forward(self, input_ids):
        return super().forward(input_ids).movedim(-1, self.class_dim)


@pytest.mark.parametrize("class_dim", [1, -1])
def test_as_many_classes_as_positions(class_dim):
    task = bb.Task(partial(Tagger, class_dim), (TOKENS, LABELS), metrics={"perplexity": perplexity})
    run = bb.train(task, make_recipe(), device="cpu")
    scores = run.model(TOKENS).movedim(class_dim, 1)
    loss, accuracy = F.cross_entropy(scores, LABELS), (scores.argmax(1) == LABELS).float().mean()
    expected = {"train_loss": loss.item(), "train_accuracy": accuracy.item(), "train_perplexity": loss.exp().item()}
    assert run.metrics == pytest.approx(expected, rel=1e-5)


def test_undeterminable_class_dimension_is_refused():
    task = bb.Task(lambda: nn.Sequential(nn.Linear(5, 25), nn.Unflatten(1, (5, 5))), (TOKENS.float(), LABELS))
    with pytest.raises(bb.BigbatchError, match="as many positions as classes"):
        bb.train(task, make_recipe())


def test_accuracy_follows_a_criterion_that_shifts_and_ignores_labels():
    def criterion(output, target):
        return F.cross_entropy(output[:, :-1].flatten(0, 1), target[:, 1:].flatten(), ignore_index=0)

    run = bb.train(bb.Task(Tagger, (TOKENS, TOKENS), criterion=criterion), make_recipe(), device="cpu")
    is_correct = run.model(TOKENS)[:, :-1].argmax(-1) == TOKENS[:, 1:]
    assert run.metrics["train_accuracy"] == pytest.approx(is_correct[TOKENS[:, 1:] != 0].float().mean().item())


def test_accuracy_follows_the_ignore_index_of_a_loss_function():
    task = make_task(loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], ignore_index=2))
    run, (x, y) = bb.train(task, make_recipe(), device="cpu"), task.train
    assert run.metrics["train_accuracy"] == pytest.approx((run.model(x).argmax(1) == y)[y != 2].float().mean().item())


class LanguageModel(Tagger):
    def forward(self, input_ids, labels):
        logits = super().forward(input_ids)
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()), logits


class Wrapper(nn.ModuleList):
    def forward(self, *arguments, **options):
        return self[0](*arguments, **options)


def test_wrapped_model_computes_its_own_loss():
    data = {"input_ids": TOKENS, "labels": TOKENS.clone()}
    run = bb.train(bb.Task(lambda: Wrapper([LanguageModel()]), data), make_recipe(), device="cpu")
    assert run.metrics["train_loss"] == pytest.approx(run.model(**data)[0].item())


def test_unshifted_labels_are_refused():
    with pytest.raises(bb.BigbatchError, match="copy its input"):
        bb.train(bb.Task(Tagger, {"input_ids": TOKENS, "labels": TOKENS.clone()}), make_recipe())


def test_criterion_with_trainable_parameters_is_refused():
    with pytest.raises(bb.BigbatchError, match="criterion has trainable parameters"):
        make_task(criterion=nn.Bilinear(3, 3, 1))
