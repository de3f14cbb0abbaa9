"""The tables, by name. Each function yields a table's cases."""

from benchmarks.suites import commands, data, embedding, head, host, passes, scoring, steps

TABLES = {
    "steps": steps.cases,
    "head": head.beside_pytorch,
    "options": head.options,
    "classes": head.class_counts,
    "passes": passes.cases,
    "data": data.cases,
    "embedding": embedding.cases,
    "scoring": scoring.cases,
    "commands": commands.cases,
    "host": host.cases,
}
