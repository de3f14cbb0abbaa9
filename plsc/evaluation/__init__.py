"""Scoring an embedder on verification, identification and IJB sets, with the work spread over the ranks."""

from plsc.evaluation.all_pairs import AllPairsTarget
from plsc.evaluation.embedding import embed_all
from plsc.evaluation.protocol import Embedder, Options, Result, Target
from plsc.evaluation.targets import open_target
from plsc.evaluation.verification import PairTarget

__all__ = [
    "AllPairsTarget",
    "Embedder",
    "Options",
    "PairTarget",
    "Result",
    "Target",
    "embed_all",
    "open_target",
]
