"""A PyTorch compiler whose every decision is data."""

from compiler.driver import logs as _logs
from compiler.driver.interface import compile, mark_dynamic, report, reset
from compiler.driver.logs import set_logs
from compiler.driver.session import session
from compiler.records.errors import CompilerError, CompilerWarning, GraphBreakError, OptionError, ReportError
from compiler.records.report import Report, load_report, merge_reports
from compiler.tracer.markers import disable, graph_break

__all__ = [
    "CompilerError",
    "CompilerWarning",
    "GraphBreakError",
    "OptionError",
    "Report",
    "ReportError",
    "compile",
    "disable",
    "graph_break",
    "load_report",
    "mark_dynamic",
    "merge_reports",
    "report",
    "reset",
    "session",
    "set_logs",
]

_logs.set_logs_from_environment()
