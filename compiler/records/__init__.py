"""The report, its tables, source locations, options and errors: plain data."""
