"""Report in, findings out: what cost most, what an edit changed, how ranks and engines differ."""
