"""The few Triton functions that kernels call, and the module that holds a kernel together with those it needs."""

import re

IMPORTS = "import triton\nimport triton.language as tl\n"
LIBDEVICE = "from triton.language.extra import libdevice\n"

# Each may call only those before it.
HELPERS = {
    "maximum": """
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
""",
    "minimum": """
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
""",
    "multiply": """
def multiply(a, b):
    return a * b
""",
    "clamp": """
def clamp(index, extent):
    return tl.minimum(tl.maximum(index, 0), extent - 1)
""",
    "floor_mod": """
def floor_mod(a, b):
    rest = a % b
    return tl.where(rest < 0, rest + b, rest)
""",
    "floor_div": """
def floor_div(a, b):
    return (a - floor_mod(a, b)) // b
""",
    "mix": """
def mix(a, b, rotation: tl.constexpr):
    a += b
    return a, (b << rotation | b >> (32 - rotation)) ^ a
""",
    "four_rounds": """
def four_rounds(a, b, r0: tl.constexpr, r1: tl.constexpr, r2: tl.constexpr, r3: tl.constexpr):
    a, b = mix(a, b, r0)
    a, b = mix(a, b, r1)
    a, b = mix(a, b, r2)
    return mix(a, b, r3)
""",
    "threefry": """
def threefry(seed, stream, position):
    key0, key1 = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    key2 = key0 ^ key1 ^ 0x1BD11BDA
    a = position.to(tl.uint32)
    b = (position >> 32 << 20).to(tl.uint32) + stream
    a, b = four_rounds(a + key0, b + key1, 13, 15, 26, 6)
    a, b = four_rounds(a + key1, b + key2 + 1, 17, 29, 16, 24)
    a, b = four_rounds(a + key2, b + key0 + 2, 13, 15, 26, 6)
    return mix(a + key0, b + key1 + 3, 17)
""",
    "uniform_float32": """
def uniform_float32(seed, stream, position):
    a, _ = threefry(seed, stream, position)
    return (a >> 8).to(tl.float32) * 2.0**-24
""",
    "uniform_float64": """
def uniform_float64(seed, stream, position):
    a, b = threefry(seed, stream, position)
    return (a.to(tl.int64) << 21 ^ (b >> 11).to(tl.int64)).to(tl.float64) * 2.0**-53
""",
}


def module(kernel: str, code: str) -> str:
    """The text of a Python module that ends with `kernel`. `code` is the same with no comments."""
    needed: list[str] = []
    for name, helper in reversed(HELPERS.items()):
        if re.search(rf"(?<![\w.]){name}\b", code):
            needed.insert(0, f"@triton.jit{helper}")
            code += helper
    return "\n\n".join([IMPORTS + LIBDEVICE * ("libdevice." in code), *needed, kernel])
