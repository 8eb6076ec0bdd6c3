"""Two gloo ranks on loopback. With FULL_SIZE=1 the model is the GPT-2 workload."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import compiler
import explorer
from tests.distributed.programs import PROGRAMS

WAYS = ("compile-of-ddp", "ddp-of-compile", "compile-of-fsdp", "fsdp-of-compile", "compile-of-fsdp-by-size")
RANKS = (0, 1)


@pytest.fixture
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    size = "workload" if os.environ.get("FULL_SIZE") else "tiny"
    command = [*launcher, "--nproc-per-node=2", "-m", "tests.distributed.training", folder, f"--size={size}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    root = Path(__file__).parent.parent.parent
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stderr[-5000:]
    return folder


def seen(folder, name, rank):
    results = json.loads((folder / f"{name}.rank{rank}.json").read_text())
    return results, compiler.load_report(folder / f"{name}.rank{rank}.report.json")


def merged(folder, name):
    return compiler.merge_reports([folder / f"{name}.rank{rank}.report.json" for rank in RANKS])


def check_training(folder, way, rank):
    results, report = seen(folder, way, rank)
    ours, eager = (torch.tensor(results[who]["losses"]) for who in ("ours", "eager"))
    torch.testing.assert_close(ours, eager)
    assert eager[1] < eager[0] and results["weights"] < 1e-5
    assert results["ours"]["collectives"] == results["eager"]["collectives"]
    assert not report.table("uncompiled")
    assert {row["phase"] for row in report.table("graphs") if row["kernels"]} == {"forward", "backward"}
    assert any(row["op"].endswith("layer_norm") for row in report.table("nodes") if row["stage"] == "captured")
    outcomes = [row["outcome"] for row in report.table("calls")]
    assert outcomes == ["compile", "hit", "hit", "compile" if rank else "hit", "hit"]


def check_program(folder, name, rank):
    results, report = seen(folder, name, rank)
    torch.testing.assert_close(*(torch.tensor(results[who]["numbers"]) for who in ("ours", "eager")))
    assert results["ours"]["collectives"] == results["eager"]["collectives"] > 0
    assert report.table("kernels") and all(row["kind"] == "graph-raised" for row in report.table("uncompiled"))


def check_findings(folder):
    for way in ("ddp-of-compile", "compile-of-fsdp"):
        report = merged(folder, way)
        assert [row["rank"] for row in report.table("models")] == [0, 1]
        about_ranks = [finding.title for finding in explorer.findings(report) if finding.title.startswith("Rank")]
        assert len(about_ranks) == 1 and about_ranks[0].startswith("Rank 1 recompiled alone"), about_ranks
    titles = [finding.title for finding in explorer.findings(merged(folder, "collectives_in_another_order"))]
    assert titles[0] == "Rank 1 runs recv where rank 0 runs send"
    assert any(title.startswith("Rank 1 has another graph") for title in titles)


def test_ranks_follow_eager_with_the_same_collectives_and_their_reports_merge(folder, subtests):
    """One test, so that the workers of a parallel run do not each start the ranks."""
    for rank in RANKS:
        for way in WAYS:
            with subtests.test(way, rank=rank):
                check_training(folder, way, rank)
        for program in PROGRAMS:
            with subtests.test(program.__name__, rank=rank):
                check_program(folder, program.__name__, rank)
    check_findings(folder)
