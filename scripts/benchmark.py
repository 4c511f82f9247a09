#!/usr/bin/env python
"""llmft against TRL on the same rows, each in a fresh process, on one CPU process or one GPU.

  benchmark.py --data train.jsonl   chats, DPO and memory on --model
  benchmark.py --data F --adapters  several adapters in one job, and a sweep, against separate runs
  benchmark.py --data F --grpo      a whole GRPO step
  benchmark.py --images             a vision-language model, on images of noise
  benchmark.py --context            activation memory under context parallelism; needs no data or network
  benchmark.py --work llama-8b      Llama 3 8B's shape with random weights; needs a GPU or --tiny, but no network
  benchmark.py --work qwen-1.5b     the same for a small model on short rows; add --grpo for sampling
  benchmark.py --gpu-suite          `llmft doctor`, the GPU tests and those workloads, in parts with a time limit
  benchmark.py --count              count a GPU's operations for llama-8b and other shapes; needs no GPU

Warm-up steps are left out of the speed: three for llama-8b and one for chats. DPO is timed over all of its steps,
since llmft scores the reference before its first one, and the memory runs have only one step. On a machine that is
shared, use --rounds: the contenders take turns that many times, and each step counts with its shortest time.
"""

import argparse
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import adapters, gpu_suite, workloads
from benchmarks.comparison import compare
from benchmarks.context import compare_degrees
from benchmarks.fresh_process import ProcessFailed, in_fresh_process
from benchmarks.grpo import compare_grpo
from benchmarks.hardware import best_product_rate, flops_per_token, has_gpu
from benchmarks.images import MODEL as IMAGE_MODEL
from benchmarks.images import compare_images
from benchmarks.profiling import print_profile
from benchmarks.random_llama import model_folder
from benchmarks.trainers import Llmft
from benchmarks.workloads import DATA_WORKLOADS, LLAMA_WARMUP_STEPS, LLAMA_WORKLOAD, RANDOM_WORKLOADS


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--work",
        nargs="+",
        choices=[*DATA_WORKLOADS, *RANDOM_WORKLOADS],
        help=f"default: all that use --data if it is given, else {LLAMA_WORKLOAD}",
    )
    parser.add_argument(
        "--steps",
        type=positive,
        help=f"warm-up included (default: {workloads.DATA_STEPS}, or {workloads.LLAMA_STEPS} for {LLAMA_WORKLOAD})",
    )
    parser.add_argument("--rounds", type=positive, default=1)
    parser.add_argument(
        "--trl-microbatches",
        type=positive,
        nargs="+",
        default=[1],
        help=f"1 is the fastest on a CPU; on a GPU, try 4 8 16, or 1 2 for {LLAMA_WORKLOAD}",
    )
    parser.add_argument("--no-trl", action="store_true", help="run only llmft's rows")
    parser.add_argument("--compile", action="store_true", help="add a row with compile: true")
    parser.add_argument("--ablations", action="store_true", help="add rows with single speed-ups switched off")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for llmft")

    data = parser.add_argument_group(", ".join(DATA_WORKLOADS))
    data.add_argument("--data", type=Path, help="JSON Lines with `question` and `answer`, such as GSM8K's training set")
    data.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    data.add_argument("--bf16", action="store_true", help="the default is fp32")

    llama = parser.add_argument_group(f"{', '.join(RANDOM_WORKLOADS)} (always bf16)")
    llama.add_argument("--folder", type=Path, help="keep the 16 GB of weights here (default: a temporary folder)")
    llama.add_argument("--tiny", action="store_true", help="shrink the model and the rows, so that a CPU will do")

    modes = parser.add_argument_group("instead of the table").add_mutually_exclusive_group()
    modes.add_argument("--profile", action="store_true", help="the top operators in an llmft step of --work")
    modes.add_argument("--count", action="store_true", help="count a GPU's operations. Takes --tiny and --set")
    modes.add_argument("--weights-only", action="store_true", help="write the model into --folder, and stop")
    modes.add_argument("--context", action="store_true", help="activation memory at context-parallel degrees 1, 2, 4")
    modes.add_argument("--grpo", action="store_true", help="time whole GRPO steps, on --data or on a random --work")
    modes.add_argument("--images", nargs="?", const=IMAGE_MODEL, metavar="MODEL", help=f"default: {IMAGE_MODEL}")
    modes.add_argument(
        "--adapters",
        nargs="*",
        choices=adapters.PARTS,
        metavar="PART",
        help=f"run these parts, or all: {', '.join(adapters.PARTS)}. Needs --data; takes --steps and --rounds",
    )
    modes.add_argument(
        "--gpu-suite",
        nargs="*",
        choices=gpu_suite.PARTS,
        metavar="PART",
        help=f"run these parts, or all: {', '.join(gpu_suite.PARTS)}. Takes --folder, --tiny, --steps, --rounds, --set",
    )
    parser.add_argument(
        "--part-seconds",
        type=positive,
        default=gpu_suite.PART_SECONDS,
        help="the time limit of each part of --gpu-suite (default: %(default)s)",
    )
    return parser


def parse_options() -> argparse.Namespace:
    parser = make_parser()
    options = parser.parse_args()
    if os.path.isdir(options.model):
        options.model = os.path.abspath(options.model)
    if options.images:
        options.images = os.path.abspath(options.images) if os.path.isdir(options.images) else options.images
        options.work = []
        return options
    options.work = options.work or (DATA_WORKLOADS if options.data else [LLAMA_WORKLOAD])
    is_suite = options.gpu_suite is not None
    if any(name in DATA_WORKLOADS for name in options.work):
        if not options.data:
            parser.error(f"every workload but {' and '.join(RANDOM_WORKLOADS)} needs --data")
        if options.profile or options.count or options.weights_only or is_suite:
            parser.error("--profile, --count, --weights-only and --gpu-suite use no data; leave out --data")
    if options.adapters is not None and not options.data:
        parser.error("--adapters needs --data")
    if options.weights_only and not options.folder:
        parser.error("--weights-only needs a --folder to keep them in")
    for name in RANDOM_WORKLOADS.keys() & options.work:
        if options.steps and options.steps <= LLAMA_WARMUP_STEPS:
            parser.error(f"--steps must be more than the {LLAMA_WARMUP_STEPS} warm-up steps of {name}")
        if not (options.tiny or options.count or options.context or is_suite or has_gpu()):
            parser.error(f"{name} needs a GPU. On a CPU, add --tiny, or give --data for the other workloads")
    return options


def print_tables(options: argparse.Namespace) -> list[str]:
    """Returns the problems found, after every workload has had its turn."""
    problems, rate_by_bf16 = [], {}
    for name in options.work:
        workload = workloads.make_workload(name, options)
        if options.no_trl:
            ours = [contender for contender in workload.contenders if isinstance(contender.trainer, Llmft)]
            workload = replace(workload, contenders=ours)
        bf16 = workload.job.bf16
        if bf16 not in rate_by_bf16:
            rate_by_bf16[bf16] = in_fresh_process(best_product_rate, bf16, options.tiny)
            print(f"Best matrix-multiply rate: {rate_by_bf16[bf16] / 1e9:,.0f} GFLOP/s", flush=True)
        problems += compare(workload, options.rounds, rate_by_bf16[bf16] / flops_per_token(workload.job.model))
    return problems


def run(options: argparse.Namespace) -> None:
    if options.gpu_suite is not None:
        if not gpu_suite.run_suite(options):
            sys.exit(1)
    elif options.adapters is not None:
        for part in options.adapters or adapters.PARTS:
            adapters.PARTS[part](options)
    elif options.images:
        compare_images(options)
    elif options.context:
        compare_degrees(options)
    elif options.grpo:
        compare_grpo(options)
    elif options.count:
        from benchmarks.counting import print_counts  # it imports torch, which this process otherwise leaves alone

        print_counts(options.tiny, options.set)
    elif options.weights_only:
        print(f"The model is in {model_folder(options.folder, workloads.random_shape(options.work[0], options.tiny))}")
    elif options.profile:
        print_profile(workloads.make_workload(options.work[0], options))
    elif problems := print_tables(options):
        sys.exit("\n".join(problems))


def main() -> None:
    options = parse_options()
    if options.work and set(options.work) <= RANDOM_WORKLOADS.keys():
        # Libraries look for optional kernels on the Hub, and would wait for a network that is not there.
        os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as temporary:
        options.folder = options.folder or Path(temporary)
        try:
            run(options)
        except ProcessFailed as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
