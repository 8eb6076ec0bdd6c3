"""A PyTorch compiler whose every decision is data."""

from compiler.records.errors import ReportError
from compiler.records.report import Report, load_report, merge_reports

__all__ = ["Report", "ReportError", "load_report", "merge_reports"]
