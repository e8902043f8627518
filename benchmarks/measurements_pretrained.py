"""The top eigenvalue, sharpness and noise scale of a pretrained model, with the process's peak memory.

python benchmarks/measurements_pretrained.py distilgpt2 --text FILE
python benchmarks/measurements_pretrained.py resnet-50 [--data-dir DIR]
"""

import argparse
import resource
from pathlib import Path

import torch
import transformers

import bigbatch as bb
from bigbatch.zoo import TaskSpec, build_task


def build_distilgpt2_objective(options: argparse.Namespace) -> bb.Objective:
    name = "distilbert/distilgpt2"
    text = options.text.read_text()[: 1000 * options.examples]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids
    sequences = tokens[0, : 64 * options.examples].view(-1, 64)
    return bb.Objective(
        transformers.AutoModelForCausalLM.from_pretrained(name), {"input_ids": sequences, "labels": sequences}
    )


def build_resnet50_objective(options: argparse.Namespace) -> bb.Objective:
    """CIFAR-10 images resized to 224 pixels, with the model's own predictions as their labels."""
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    task = build_task(TaskSpec(model="cnn", data="cifar10", train_size=options.examples), data_dir=options.data_dir)
    images = torch.nn.functional.interpolate(
        task.splits["train"].sample_batch(options.examples)[0], 224, mode="bilinear"
    )
    images = (images - 0.45) / 0.225
    with torch.no_grad():
        labels = model(images).logits.argmax(1)
    return bb.Objective(model, {"pixel_values": images, "labels": labels}, batchnorm_group=options.group)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=["distilgpt2", "resnet-50"])
    parser.add_argument("--examples", type=int, default=16)
    parser.add_argument("--group", type=int, default=8)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--data-dir")
    options = parser.parse_args()
    if options.model == "distilgpt2" and options.text is None:
        parser.error("distilgpt2 needs --text FILE")
    objective = (build_distilgpt2_objective if options.model == "distilgpt2" else build_resnet50_objective)(options)
    for measure in bb.eigenvalues, bb.sharpness, bb.noise_scale:
        result = measure(objective)
        status = result.model_dump(include={"converged", "status", "resolved", "interval"})
        passes = result.cost.work / options.examples
        peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(
            f"{measure.__name__} {result.value:.4g} {status}, {passes:.0f} gradients, peak {peak_gigabytes:.1f} GB",
            flush=True,
        )
        del result


if __name__ == "__main__":
    main()
