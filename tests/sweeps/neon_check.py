"""Cross-compile the vector math and the routines for 64-bit Arm, and check their results under emulation.

Needs Debian's g++-aarch64-linux-gnu and qemu-user. CROSS_CXX names another cross compiler.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from compiler.codegen.routines.sources import routine_source


def main():
    products = "matmul", "thin_matmul", "convolution", "depthwise", "depthwise_gradient"
    attentions = "attention", "thin_attention_float32", "attention_backward"
    widening = (f"widening_matmul_{element}" for element in ("bfloat16", "float16", "int8"))
    routines = routine_source("elementary", *products, *attentions, *widening)
    source = "#include <stdlib.h>\n" + routines + Path(__file__).with_suffix(".cpp").read_text()
    compiler = shlex.split(os.environ.get("CROSS_CXX", "aarch64-linux-gnu-g++"))
    flags = ["-std=c++17", "-O2", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", "-static"]
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/check"
        subprocess.run([*compiler, *flags, "-x", "c++", "-", "-o", program], input=source, text=True, check=True)
        return subprocess.run(["qemu-aarch64", program]).returncode


if __name__ == "__main__":
    sys.exit(main())
