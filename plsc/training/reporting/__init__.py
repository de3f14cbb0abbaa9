"""What a run shows and records: the console, metrics.jsonl, VisualDL and warnings about its health."""
