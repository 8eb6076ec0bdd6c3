"""`compile-explorer show`: saved reports as text, as a page, or as CSV."""

import tempfile
from pathlib import Path

import explorer
from compiler.records.errors import ReportError
from compiler.records.report import Report, load_report, merge_reports


def show(paths: list[Path], output: Path | None, csv_folder: Path | None) -> int:
    if output:
        require_writable(output)
    report = load_report(paths[0]) if len(paths) == 1 else merge_reports(paths)
    print(explorer.summary(report))
    if output:
        print(f"Wrote {write(report, output)}")
    if csv_folder:
        print(f"Wrote {len(report.to_csv(csv_folder))} tables to {csv_folder}")
    return 0


def write(report: Report, output: Path) -> Path:
    return report.save(output) if output.suffix == ".json" else explorer.save_html(report, output)


def require_writable(output: Path) -> None:
    """Checked first, so that a long run is not lost to a slip in the file's name."""
    if output.suffix not in (".html", ".htm", ".json"):
        raise ReportError(f"-o takes a file that ends in .html or .json, not {str(output)!r}")
    if output.is_dir():
        raise ReportError(f"cannot write {output}: it is a folder")
    output.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=output.parent).close()
