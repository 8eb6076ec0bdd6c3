"""Runs PyTorch's own table of operators through `compiler.compile`, and compares values and gradients with eager.

    python -m tests.sweeps.opinfo                     # float32 in full, and the other dtypes on a sample
    python -m tests.sweeps.opinfo --dtypes int64 --samples 2 --only softmax --dynamic

Each operator runs in a worker process, so that a crash is reported as that operator's fault.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch

from tests.lowering.operator_table import Outcome, check_errors, check_operator, check_sizes_from_data, operators

DTYPES = ("float32", "bfloat16", "float64", "int64", "bool")
SAMPLES_OF_OTHER_DTYPES = 3

# torch.compile's own share on a sample of the table.
LEAST_ONE_GRAPH_SHARE = 0.97
LEAST_WITHOUT_LIBRARIES = 200


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--samples", type=int, help="at most this many of each operator's samples")
    parser.add_argument("--seed", type=int, default=0, help="which samples those are")
    parser.add_argument("--only", nargs="+", default=[""], help="the operators whose names hold one of these")
    parser.add_argument("--part", default="1/1", help="K/N: every N-th operator, from the K-th")
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic sizes")
    parser.add_argument("--channels-last", action="store_true", help="lay the inputs out with permuted strides")
    parser.add_argument("--from-data", action="store_true", help="let a mask decide some sizes, down to 1 and 0")
    parser.add_argument("--errors", action="store_true", help="instead, check that invalid inputs raise as in eager")
    parser.add_argument("--verbose", action="store_true", help="a line for every operator")
    return parser.parse_args()


def outcomes(names, check, *arguments):
    worker = None
    for name in names:
        worker = worker or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            yield name, worker.submit(check, name, *arguments).result()
        except BrokenProcessPool:
            worker = None
            yield name, Outcome(samples=1, fault="the process crashed")
    if worker:
        worker.shutdown()


def describe(outcome):
    if outcome.fault:
        return f"WRONG: {outcome.fault}"
    if outcome.split:
        return f"not one graph: {outcome.split}"
    return f"library calls: {', '.join(sorted(outcome.library_calls))}" if outcome.library_calls else "ok"


def chosen_names(dtype, arguments):
    part, parts = map(int, arguments.part.split("/"))
    return [name for name in operators(dtype) if any(word in name for word in arguments.only)][part - 1 :: parts]


def sweep_errors(arguments):
    names, samples, wrong = chosen_names(torch.float32, arguments), 0, 0
    for name, outcome in outcomes(names, check_errors, arguments.samples or SAMPLES_OF_OTHER_DTYPES):
        samples, wrong = samples + outcome.samples, wrong + bool(outcome.fault)
        if outcome.fault:
            print(f"{name}: {describe(outcome)}", flush=True)
    print(f"{samples} invalid inputs, {wrong} operators wrong")
    return not wrong


def sweep(dtype_name, arguments):
    """Print what went wrong and a summary, and return whether the dtype met its marks."""
    dtype = getattr(torch, dtype_name)
    names = chosen_names(dtype, arguments)
    samples = arguments.samples or (None if dtype == torch.float32 else SAMPLES_OF_OTHER_DTYPES)
    ran = []
    check = check_sizes_from_data if arguments.from_data else check_operator
    variant = () if arguments.from_data else (arguments.dynamic, arguments.channels_last)
    for name, outcome in outcomes(names, check, dtype, samples, arguments.seed, *variant):
        if outcome.fault or outcome.split or arguments.verbose:
            print(f"{dtype_name} {name}: {describe(outcome)}", flush=True)
        if outcome.samples:
            ran.append(outcome)
    wrong = sum(bool(outcome.fault) for outcome in ran)
    whole = sum(not outcome.split for outcome in ran)
    generated = sum(outcome.is_generated for outcome in ran)
    print(
        f"{dtype_name}: {len(ran)} operators, {sum(outcome.samples for outcome in ran)} samples, {wrong} wrong, "
        f"{whole} in one graph ({whole / max(len(ran), 1):.1%}), {generated} that are not views need no library call",
        flush=True,
    )
    is_whole_table = dtype == torch.float32 and len(names) == len(operators(dtype)) and not arguments.from_data
    meets_marks = whole >= LEAST_ONE_GRAPH_SHARE * len(ran) and generated >= LEAST_WITHOUT_LIBRARIES
    return not wrong and (meets_marks or not is_whole_table)


def main():
    arguments = parse_arguments()
    if arguments.errors:
        sys.exit(not sweep_errors(arguments))
    passed = [sweep(dtype_name, arguments) for dtype_name in arguments.dtypes]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
