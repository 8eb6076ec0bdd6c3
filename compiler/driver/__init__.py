"""The pipeline, the segment cache, sessions and export."""
