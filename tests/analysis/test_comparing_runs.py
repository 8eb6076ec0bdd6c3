import pytest

import compiler
import explorer
from tests.sample_reports import FILE, add_recompile, clean_history, report_of, troubled_history


def ranks(*histories):
    return compiler.merge_reports([report_of(history) for history in histories])


def test_like_ranks_are_clean():
    assert explorer.findings(ranks(clean_history(), clean_history())) == []


def test_a_problem_that_all_ranks_share_is_told_once():
    shared = explorer.findings(ranks(troubled_history(), troubled_history()))
    assert [finding.title for finding in shared] == [
        finding.title for finding in explorer.findings(report_of(troubled_history()))
    ]


def test_the_rank_that_recompiled_alone_is_the_top_finding():
    top, *_ = explorer.findings(ranks(clean_history(), clean_history(), add_recompile(clean_history())))
    assert top.title == "Rank 2 recompiled alone: x.size(0) changed"
    assert (top.file, top.line) == (FILE, 2)


def test_the_rank_with_another_graph_is_named_with_the_first_op_that_differs():
    (finding,) = explorer.findings(ranks(clean_history(last_op="aten.tanh.default"), clean_history(), clean_history()))
    assert finding.title == "Rank 0 has another graph: tanh where rank 1 has softmax"
    assert finding.line == 5


def test_collectives_in_another_order_come_before_all_else():
    def running(*names):
        history = clean_history()
        for line, name in enumerate(names, 2):
            history.add("breaks", reason=f"torch.distributed.{name} is a collective", file=FILE, line=line)
        return history

    top, *_ = explorer.findings(ranks(running("all_reduce", "broadcast"), running("broadcast", "all_reduce")))
    assert (top.title, top.line) == ("Rank 1 runs broadcast where rank 0 runs all_reduce", 2)


def test_two_engines_are_side_by_side_with_unknown_figures_shown_as_unknown():
    text = str(explorer.summary(report_of(troubled_history(), clean_history(engine="torch"))))
    rows = {line.split("  ")[0]: line.split()[-2:] for line in text.splitlines() if "  " in line}
    assert rows["step"] == ["compiler", "torch.compile"]
    assert rows["graph breaks"] == ["1", "0"]
    assert rows["speed-up"] == ["1.50×", "unknown"]


def test_a_diff_has_what_went_and_what_came():
    diff = explorer.diff(report_of(troubled_history()), report_of(clean_history(last_op="aten.tanh.default")))
    changes = {(change.topic, change.what): (change.before, change.after) for change in diff.changes}
    assert changes["breaks", "print"] == (1, 0)
    assert changes["ops", "tanh"] == (0, 1)
    assert changes["kernels", "softmax on sm_90 with a spill"] == (1, 0)
    assert ("ops", "relu") not in changes
    verdicts = {figure.measure.name: figure.verdict for figure in diff.figures}
    assert (verdicts["recompiles"], verdicts["kernels"], verdicts["run time"]) == ("better", "same", "unknown")
    assert diff.edit == ["- print(y.shape)"]


def test_a_report_does_not_differ_from_its_saved_copy(tmp_path):
    report = report_of(troubled_history())
    assert "No change" in str(explorer.diff(report, report.save(tmp_path / "run.json")))


def test_what_is_not_a_report_is_named():
    with pytest.raises(TypeError, match="diff takes a report, its path or a compiled callable, not int"):
        explorer.diff(report_of(), 3)
