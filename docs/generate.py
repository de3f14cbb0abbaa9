"""Write the reference for the settings and the Python API, and the tables of timings. `make docs` runs it."""

import inspect
import pkgutil
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from benchmarks import results
from plsc.errors import UserError
from plsc.settings.checking import meaning, shown_default
from plsc.settings.groups import GROUPS

REFERENCE = Path(__file__).with_name("reference")
_MARK = "<!-- `make docs` generates the rest of this page from the code. -->\n"
_TIMINGS = re.compile(r"(<!-- timings: (.+) -->\n)(?s:.*?)(<!-- end -->)")
_TIMED_PAGES = (REFERENCE / "performance.md", REFERENCE.parents[1] / "README.md")

# A class is followed by its members, which start with a dot. A module before a colon is not shown.
API = {
    "Training": "plsc.train plsc.Run",
    "Models and galleries": (
        "plsc.load plsc.Model .embed .embedding_size plsc.evaluate "
        "plsc.Gallery .load .add .add_embeddings .remove .identities .search .search_embeddings .save "
        "plsc.Match"
    ),
    "Errors": "plsc.UserError plsc.Aborted",
    "Your own training loop": (
        "plsc.init plsc.LargeScaleClassifier .__call__ .top_k .centers .biases .store .health "
        "plsc.minimize plsc.step.building:Step plsc.LossScaling"
    ),
    "Distributed primitives": "plsc.distributed_partial_fc_sample plsc.batch_shuffle plsc.batch_unshuffle",
    "Checkpoints and backbones": (
        "plsc.checkpoint.open_checkpoint plsc.checkpoint.Checkpoint .backbone_weights .centers "
        "plsc.backbones.build_backbone"
    ),
    "Passes": (
        "passes.optimize_tables passes.optimize_table passes.lazy_momentum_pass passes.sampled_momentum_pass "
        "passes.sampled_adam_pass passes.gather_optimization_pass passes.amp_pass passes.Report "
        "passes.PassError passes.compare passes.Comparison passes.catch_up passes.save passes.load "
        "passes.save_inference_model"
    ),
}
# Users construct these classes. They only receive the others.
_CONSTRUCTED = ("plsc.Gallery", "plsc.LargeScaleClassifier", "plsc.LossScaling")


def _settings() -> Iterator[str]:
    for group in GROUPS:
        rows = (
            f"| `{name}` | {shown_default(each)} | {meaning(each)} |"
            for name, each in group.model_fields.items()
        )
        yield f"## {group.__doc__}"
        yield "\n".join(["| Setting | Default | Meaning |", "|---|---|---|", *rows])


def _api() -> Iterator[str]:
    for title, names in API.items():
        yield f"## {title}"
        owner = ""
        for name in names.split():
            is_member = name.startswith(".")
            owner = owner if is_member else name
            path = owner + name if is_member else name
            thing = pkgutil.resolve_name(path)
            shown = path.rpartition(":")[2]
            yield f"{'####' if is_member else '###'} `{shown}`"
            if inspect.isroutine(thing) or path in _CONSTRUCTED:
                yield f"```text\n{shown.rpartition('.')[2]}{_arguments(inspect.signature(thing))}\n```"
            yield inspect.cleandoc(thing.__doc__)


def _arguments(signature: inspect.Signature) -> str:
    plain = [
        each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"
    ]
    return textwrap.fill(str(inspect.Signature(plain)), 90, subsequent_indent="    ")


def _timings(block: re.Match) -> str:
    """One table of benchmarks/results.csv, or for `machines` a list of where they were measured."""
    opening, name, closing = block.groups()
    figures = results.read()
    if name == "machines":
        lines = dict.fromkeys(f"- {each.machine}: {each.versions}" for each in figures)
        table = "\n".join(lines)
    else:
        own = [each for each in figures if each.table == name]
        if not own:
            raise UserError(f"{results.FILE} has no rows of the table {name}")
        table = results.markdown(own)
    return f"{opening}\n{table}\n\n{closing}"


def pages() -> dict[Path, str]:
    """Each page's text. What lies outside the marks is kept."""
    texts = {file: _TIMINGS.sub(_timings, file.read_text()) for file in _TIMED_PAGES}
    for file, parts in {REFERENCE / "settings.md": _settings(), REFERENCE / "python-api.md": _api()}.items():
        introduction = file.read_text().partition(_MARK)[0]
        texts[file] = "\n".join([introduction + _MARK, *(f"{each}\n" for each in parts)])
    return texts


if __name__ == "__main__":
    try:
        generated = pages()
    except UserError as error:
        sys.exit(str(error))
    for file, text in generated.items():
        file.write_text(text)
