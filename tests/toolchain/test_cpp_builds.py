import ctypes
import os
import subprocess
import tempfile
from importlib.resources import files

import pytest
import torch

from compiler.records.errors import OptionError, ToolchainError
from compiler.toolchain import cpp, timing
from compiler.toolchain.cpu_resources import cpu_resources
from compiler.toolchain.isa import isa_named, native_isa, runnable_isas


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPILER_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))


def returning(number):
    return f'extern "C" int answer() {{ return {number}; }}'


def test_libraries_come_back_in_order_and_then_from_the_cache(tmp_path):
    paths = cpp.build_libraries([returning(n) for n in (1, 2, 3, 1)])
    assert [ctypes.CDLL(str(path)).answer() for path in paths] == [1, 2, 3, 1]
    assert cpp.start_build(returning(2)).cached and not cpp.start_build(returning(4)).cached
    assert not list((tmp_path / "tmp").iterdir()), "a finished or dropped build leaves nothing behind"


def test_corrupt_or_evicted_library_is_built_again():
    cpp.build_libraries([returning(5)])[0].write_bytes(b"\x7fELF garbage")
    build = cpp.start_build(returning(5))
    assert not build.cached
    build.result().unlink()
    assert build.load().answer() == 5


def test_assembly_is_kept_from_the_build(monkeypatch):
    cpp.build_libraries([returning(12345)])
    monkeypatch.setattr(subprocess, "Popen", None)
    assert "12345" in cpp.assembly(returning(12345))


def test_arithmetic_is_eagers():
    source = """extern "C" float difference(float a, float b, float c) { return a * b - c; }
                extern "C" int grows(int n) { return n + 1 > n; }"""
    library = cpp.start_build(source).load()
    library.difference.restype = ctypes.c_float
    a = torch.tensor(1 / 3)
    assert library.difference(*(ctypes.c_float(each.item()) for each in (a, a, a * a))) == 0
    assert library.grows(2**31 - 1) == 0


def test_threads_are_torchs():
    source = (files("compiler.codegen.cpp") / "include" / "threads.h").read_text()
    source += """extern "C" int count(int worthwhile) {
      int n = 0;
      ce::parallel(worthwhile, [&](int, int) { __atomic_add_fetch(&n, 1, __ATOMIC_RELAXED); });
      return n;
    }"""
    threaded = cpp.start_build(source).load()
    without_openmp = cpp.start_build(source, flags=["-UCE_THREADS"]).load()
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        assert (threaded.count(1), threaded.count(0), without_openmp.count(1)) == (3, 1, 1)
    finally:
        torch.set_num_threads(before)


def test_refused_source_gives_the_compilers_message():
    with pytest.raises(ToolchainError, match="no_such_name"):
        cpp.build_libraries([returning(6), "int x = no_such_name;"])


def test_missing_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    assert cpp.find_compiler() is None
    with pytest.raises(ToolchainError, match=r"/no/such/compiler.*apt install g\+\+"):
        cpp.build_libraries([returning(7)])


def test_cxx_may_have_arguments_which_join_the_key(monkeypatch):
    program = cpp.require_compiler().command[0]
    for number in (8, 9):
        monkeypatch.setenv("CXX", f"{program} -DNUMBER={number}")
        assert cpp.start_build(returning("NUMBER")).load().answer() == number


def test_interrupted_build_can_be_collected_later(monkeypatch):
    build = cpp.start_build(returning(10))
    wait = subprocess.Popen.wait

    def interrupt_once(process):
        monkeypatch.setattr(subprocess.Popen, "wait", wait)
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess.Popen, "wait", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        build.result()
    assert build.load().answer() == 10


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_build_started_before_a_fork_serves_both_processes():
    build = cpp.start_build(returning(11))
    if (child := os.fork()) == 0:
        try:
            os._exit(build.load().answer())
        finally:
            os._exit(1)
    assert build.load().answer() == 11
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 11


def test_isa_can_be_narrowed_but_not_misnamed(monkeypatch):
    monkeypatch.setenv("COMPILER_CPU_ISA", "generic")
    assert native_isa().vector_bytes == 16
    assert isa_named("x86-64-v3").name == "avx2"
    monkeypatch.setenv("COMPILER_CPU_ISA", "avx513")
    with pytest.raises(OptionError, match="did you mean 'avx512'"):
        native_isa()
    monkeypatch.setenv("COMPILER_CPU_ISA", "avx2" if isa_named("neon") in runnable_isas() else "neon")
    with pytest.raises(OptionError, match="cannot run"):
        native_isa()


@pytest.mark.parametrize("isa", runnable_isas(), ids=lambda isa: isa.name)
def test_resources_show_the_width_and_the_spills_of_each_kernel(isa):
    def kernel(name, count):
        names = [f"s{i}" for i in range(count)]
        return f"""extern "C" void {name}(V* x, long n) {{
          V {", ".join(f"{each} = x[{i}]" for i, each in enumerate(names))};
          for (long i = 0; i < n; ++i) {{ {" ".join(f"{each} *= x[i];" for each in names)} }}
          x[0] = {" + ".join(names)};
        }}\n"""

    source = f"typedef float V __attribute__((vector_size({isa.vector_bytes})));\n"
    source += kernel("roomy", 8) + kernel("crowded", 48)
    roomy, crowded = (cpu_resources(source, name, isa) for name in ("roomy", "crowded"))
    assert roomy.vector_bits == 8 * isa.vector_bytes and 8 <= roomy.registers <= 12 and roomy.spill_bytes == 0
    assert crowded.spill_bytes >= 16 * isa.vector_bytes and crowded.registers > roomy.registers
    assert "crowded" not in roomy.assembly
    with pytest.raises(ToolchainError, match="'absent'"):
        cpu_resources(source, "absent", isa)


def test_limits_of_the_machine_are_measured_once(monkeypatch):
    limits = timing.machine_limits()
    assert limits["bytes_per_second"] > 0 and limits["flops_per_second"] > 0
    monkeypatch.setattr(timing, "samples", None)
    assert timing.machine_limits() == limits
