import copy

import pytest
import torch

import bigbatch as bb

transformers = pytest.importorskip("transformers")

from bigbatch.integrations.transformers import BatchSizeCallback, MeasureCallback, scale_arguments  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = torch.randint(7, (36, 6), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.masked_fill(torch.arange(6) > 1 + torch.arange(36)[:, None] % 5, -100)  # unequal token counts
SCHEDULE = bb.BatchSchedule({0: 4, 8: 16}, rule="linear")


@pytest.fixture
def make_arguments(tmp_path):
    defaults = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "save_strategy": "no", "logging_steps": 1}
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    return lambda **overrides: transformers.TrainingArguments(tmp_path, **defaults | sizes | overrides)


def build_trainer(args, dropout=0.0):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=7,
            hidden_size=4,
            intermediate_size=4,
            num_hidden_layers=1,
            num_attention_heads=1,
            attention_dropout=dropout,
            initializer_range=0.5,
        )
    )
    data = [{"input_ids": tokens, "labels": labels} for tokens, labels in zip(TOKENS, LABELS, strict=True)]
    return transformers.Trainer(model, args, train_dataset=data)


def get_logged_values(trainer, name):
    return [record[name] for record in trainer.state.log_history if name in record]


def train_with_schedule(args, **options):
    trainer = build_trainer(args)
    trainer.add_callback(BatchSizeCallback(trainer, SCHEDULE))
    trainer.train(**options)
    return trainer


@pytest.mark.parametrize("bf16", [False, True])
def test_measure_callback_does_not_affect_training(bf16, make_arguments):
    (baseline := build_trainer(make_arguments(bf16=bf16, num_train_epochs=1), 0.2)).train()
    measured = build_trainer(make_arguments(bf16=bf16, num_train_epochs=1), 0.2)
    measured.add_callback(MeasureCallback(measured, every=9, examples=36))
    measured.train()
    torch.testing.assert_close(measured.model.state_dict(), baseline.model.state_dict(), atol=0, rtol=0)
    assert get_logged_values(measured, "loss") == get_logged_values(baseline, "loss")
    model = measured.accelerator.unwrap_model(measured.model, keep_fp32_wrapper=False)
    objective = bb.Objective(model, {"input_ids": TOKENS, "labels": LABELS})
    eigenvalues = bb.eigenvalues(objective).values
    assert get_logged_values(measured, "bigbatch/top_eigenvalue") == pytest.approx(eigenvalues, rel=1e-4)
    assert get_logged_values(measured, "bigbatch/sharpness") == pytest.approx([bb.sharpness(objective).value], rel=0.01)
    assert get_logged_values(measured, "bigbatch/noise_scale")[0] > 0


@pytest.mark.parametrize(("max_steps", "sizes"), [(-1, [4, 4, 8, 16, 4, 16, 16, 4]), (7, [4, 4, 8, 8, 4])])
def test_batch_size_callback_matches_reference_loop(max_steps, sizes, make_arguments):
    options = {"optim": "sgd", "learning_rate": 0.02, "max_grad_norm": 0, "train_sampling_strategy": "sequential"}
    args = make_arguments(max_steps=max_steps, **options)
    reference, trainer, seen = copy.deepcopy(build_trainer(args).model), train_with_schedule(args), 0
    assert get_logged_values(trainer, "bigbatch/batch_size") == sizes
    lr_factors, losses = get_logged_values(trainer, "bigbatch/lr_factor"), get_logged_values(trainer, "loss")
    for size, lr_factor, logged_loss in zip(sizes, lr_factors, losses, strict=True):
        rows = slice(seen % 36, seen % 36 + size)
        reference.zero_grad()
        (loss := reference(input_ids=TOKENS[rows], labels=LABELS[rows]).loss).backward()
        torch.optim.SGD(reference.parameters(), 0.02 * (1 - seen / sum(sizes)) * lr_factor).step()
        assert logged_loss == pytest.approx(loss.item(), rel=1e-3)
        seen += size
    torch.testing.assert_close(trainer.model.state_dict(), reference.state_dict())
    assert (trainer.state.global_step, args.gradient_accumulation_steps) == (seen // 4, 2)


@pytest.mark.parametrize("checkpoint", ["checkpoint-4", "checkpoint-13"])
def test_batch_size_callback_resumes_within_epoch(checkpoint, make_arguments, tmp_path):
    uninterrupted = train_with_schedule(make_arguments(save_strategy="steps", save_steps=3, learning_rate=0.01))
    resumed = train_with_schedule(make_arguments(learning_rate=0.01), resume_from_checkpoint=str(tmp_path / checkpoint))
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), atol=0, rtol=0)


def test_scale_arguments_matches_recipe_scaling_and_preserves_example_counts(make_arguments):
    original = make_arguments(max_steps=1600, warmup_steps=320, save_steps=500, weight_decay=0.1, learning_rate=1e-3)
    scaled = scale_arguments(original, 64, per_device=8)
    recipe = bb.Recipe(batch_size=4, examples=6400, optimizer={"name": "adamw", "weight_decay": 0.1})
    adamw = bb.scale(recipe, 64).optimizer
    assert (scaled.learning_rate, scaled.weight_decay, scaled.adam_epsilon) == (adamw.lr, adamw.weight_decay, adamw.eps)
    assert (scaled.adam_beta1, scaled.adam_beta2) == adamw.betas
    assert (scaled.per_device_train_batch_size, scaled.gradient_accumulation_steps) == (8, 8)
    assert (scaled.max_steps, scaled.get_warmup_steps(100), scaled.save_steps) == (100, 30, 31)
    assert original.max_steps == 1600
    assert scale_arguments(make_arguments(lr_scheduler_type="constant"), 8).lr_scheduler_type == "constant_with_warmup"
    assert build_trainer(scale_arguments(make_arguments(), 12, rule="sqrt")).train().global_step == 6


@pytest.mark.parametrize(
    ("overrides", "size", "message"),
    [({}, 7, "not a multiple"), ({"optim": "adafactor"}, 8, "adafactor"), ({"warmup_steps": 5}, 8, "data_size")],
)
def test_scale_arguments_rejects_invalid_arguments(overrides, size, message, make_arguments):
    with pytest.raises(bb.BigbatchError, match=message):
        scale_arguments(make_arguments(**overrides), size)


def test_merged_update_equals_large_batch_update_if_model_ignores_item_count(make_arguments):
    def train_classifier(batch_size, schedule=None):
        torch.manual_seed(0)
        sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.BertConfig(vocab_size=7, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
        options = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "num_train_epochs": 1}
        args = make_arguments(per_device_train_batch_size=batch_size, gradient_accumulation_steps=1, **options)
        data = [{"input_ids": tokens, "labels": tokens[0] % 2} for tokens in TOKENS[:25]]
        trainer = transformers.Trainer(transformers.BertForSequenceClassification(config), args, train_dataset=data)
        if schedule:
            trainer.add_callback(BatchSizeCallback(trainer, schedule))
        trainer.train()
        return trainer

    actual, expected = train_classifier(8, bb.BatchSchedule({0: 32}, rule="constant")), train_classifier(32)
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict())
    assert get_logged_values(actual, "bigbatch/batch_size") == [25]
    assert get_logged_values(actual, "loss") == pytest.approx(get_logged_values(expected, "loss"))


def compute_lr_fractions(args, step_count):
    optimizer = torch.optim.SGD([torch.zeros(1)], args.learning_rate)
    name, warmup_steps = args.lr_scheduler_type, args.get_warmup_steps(step_count)
    scheduler = transformers.get_scheduler(name, optimizer, warmup_steps, step_count, args.lr_scheduler_kwargs)
    return [scheduler.lr_lambdas[0](round(step_count * progress)) for progress in (0.6, 0.8, 0.9, 1.0)]


@pytest.mark.parametrize("length", [{"max_steps": 1600}, {"num_train_epochs": 2}])
@pytest.mark.parametrize(
    ("name", "options", "rule"),
    [
        ("warmup_stable_decay", {"num_stable_steps": 1120, "num_decay_steps": 320}, "auto"),
        ("warmup_stable_decay", {"num_decay_steps": 1280, "min_lr_ratio": 0.1}, "auto"),
        ("cosine_with_min_lr", {"min_lr": 2e-5}, "linear"),
        ("polynomial", {"lr_end": 2e-5}, "sqrt"),
        ("inverse_sqrt", {"timescale": 800}, "sqrt"),
        ("inverse_sqrt", {}, "sqrt"),
    ],
)
def test_scale_arguments_preserves_schedule_shape(name, options, rule, length, make_arguments):
    original = make_arguments(lr_scheduler_type=name, lr_scheduler_kwargs=options, warmup_steps=160, **length)
    scaled = scale_arguments(original, 64, rule=rule, data_size=3200)
    assert compute_lr_fractions(scaled, 100) == pytest.approx(compute_lr_fractions(original, 1600), abs=0.01)


def test_scale_arguments_counts_the_partial_step_of_an_epoch(make_arguments):
    assert scale_arguments(make_arguments(max_steps=500), 128, data_size=200).max_steps == 20  # 10 epochs


def test_scale_arguments_reports_changes_that_it_cannot_apply(make_arguments, capsys):
    with pytest.warns(UserWarning, match="steps are left"):
        scale_arguments(
            make_arguments(lr_scheduler_type="reduce_lr_on_plateau", eval_strategy="epoch", max_steps=99), 8
        )
    assert "cannot express warmup" in capsys.readouterr().err
