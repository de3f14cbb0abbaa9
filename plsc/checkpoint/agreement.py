"""Work on files that either succeeds on every rank or fails on every rank."""

from collections.abc import Callable
from typing import Any

from plsc.distributed import job
from plsc.errors import UserError


def on_every_rank(work: Callable[[], Any], doing: str) -> list[Any]:
    """Every rank's result of `work`, which is JSON; or the first rank's failure, raised on all."""
    result = None
    failure = None
    try:
        result = work()
    except OSError as error:
        failure = f"cannot {doing}: {error.strerror or error}"
    except UserError as error:
        failure = str(error)
    outcomes = job.all_gather_json([result, failure])
    for rank, (_, failure) in enumerate(outcomes):
        if failure:
            raise UserError(f"{failure} (on rank {rank})" if rank else failure)
    return [result for result, _ in outcomes]


def on_first_rank(work: Callable[[], Any], doing: str) -> Any:
    return on_every_rank(work if job.rank() == 0 else lambda: None, doing)[0]
