"""The `%%compile` magic and the views of a report."""
