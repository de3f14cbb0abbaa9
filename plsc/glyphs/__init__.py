"""Training sets with very many classes, drawn from Debian's CJK fonts and word lists."""
