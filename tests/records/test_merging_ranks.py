import pytest

import compiler
from compiler.records.errors import ReportError
from tests.sample_reports import clean_history, report_of, troubled_history


def saved_on_rank(rank, history, folder, monkeypatch):
    with monkeypatch.context() as launched:
        launched.setenv("RANK", str(rank))
        return report_of(history).save(folder / f"{rank}.json")


def test_each_report_keeps_the_rank_that_it_was_saved_on(tmp_path, monkeypatch):
    paths = [saved_on_rank(3, troubled_history(), tmp_path, monkeypatch)]
    paths += [saved_on_rank(1, clean_history(), tmp_path, monkeypatch)]
    merged = compiler.merge_reports(paths)
    assert [row["rank"] for row in merged.table("models")] == [1, 3]
    assert {row["rank"] for row in merged.table("breaks")} == {3}
    assert compiler.load_report(merged.save(tmp_path / "all.json")).table("nodes") == merged.table("nodes")


def test_reports_without_ranks_count_from_zero_and_are_left_alone():
    parts = [report_of(clean_history()), report_of(clean_history())]
    assert [row["rank"] for row in compiler.merge_reports(parts).table("models")] == [0, 1]
    assert "rank" not in parts[0].table("models")[0]


def test_a_rank_that_is_given_twice_or_not_at_all_is_an_error(tmp_path, monkeypatch):
    path = saved_on_rank(0, clean_history(), tmp_path, monkeypatch)
    with pytest.raises(ReportError, match="two of the reports come from rank 0"):
        compiler.merge_reports([path, path])
    with pytest.raises(ReportError, match="report 1 has no rank"):
        compiler.merge_reports([path, report_of(clean_history())])
