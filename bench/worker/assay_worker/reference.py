"""Makes docs/reference.md: python -m assay_worker.reference > docs/reference.md"""

import re
from typing import Any

from assay_catalog.record import addition_names
from assay_records import RECORDS

from .selection import describe

_HEAD = """\
# The utilities

Each is exported by `torch_assay`, with the original's name, parameters, defaults, result types and
exception types. The last column gives the keywords that assay adds, and the faults of the original
that it corrects. This page is made from the catalog, by `python -m assay_worker.reference`.

| utility | family | does | origin | how it differs |
|---|---|---|---|---|
"""


def _text(text: str) -> str:
    return re.sub(r"([\\|*<>\[\]]|(?<!\w)_)", r"\\\1", text)


def _line(record: dict[str, Any]) -> str:
    origin = "new in assay"
    if pin := record["origin"]:
        address = "https://github.com/{repository}/blob/{commit}/{path}".format(**pin)
        origin = f"[{pin['repository']}]({address})"
    changes = [f"{_text(reason[0].upper() + reason[1:])}." for reason in record["divergences"]]
    if added := addition_names(record["additions"], quote="`"):
        changes.insert(0, f"Adds {added}.")
    cells = (f"`{record['utility']}`", record["family"], _text(record["summary"]), origin)
    return f"| {' | '.join(cells)} | {'<br>'.join(changes)} |\n"


def page() -> str:
    return _HEAD + "".join(
        _line(describe(record)) for record in RECORDS if record.family != "examples"
    )


if __name__ == "__main__":
    print(page(), end="")
