"""Native operators, built on first use: `cpu/`, `cuda/`, and in `common/` what the two share."""
