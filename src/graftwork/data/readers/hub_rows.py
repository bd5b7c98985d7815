"""Rows of a data set on the Hugging Face hub."""

import re
from collections.abc import Iterator

from graftwork.data.readers.arrow_rows import BATCH_ROWS, read_batches
from graftwork.data.readers.row import Row, missing_extra
from graftwork.errors import UserError

# The owner is required: `datasets` takes a bare "json" or "text" to mean the files of the working folder.
HUB_SOURCE = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<config>[^:@/*?]+))?(@(?P<split>[\w.+%:\[\] -]+))?")


def read_hub(name: str, config: str | None, split: str | None) -> Iterator[Row]:
    split = split or "train"
    label = f"{name}:{config}@{split}" if config else f"{name}@{split}"
    try:
        import datasets
    except ImportError:
        raise missing_extra(f"{label} (no such file or folder, so taken as a hub data set)", "datasets") from None

    try:
        rows = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # the library raises its own, its HTTP client's, Arrow's and OS errors
        detail = " ".join(str(error).split())[:400].rstrip(".")  # its later lines list the configs to choose from
        raise UserError(
            f"{label}: there is no such file or folder, and the hub did not give it ({detail}). Check the path or "
            "the name (owner/name:config@split), the network and, for a gated data set, `hf auth login`."
        ) from error
    if not len(rows):
        raise UserError(f"{label}: there are no rows. Choose another split or slice.")
    yield from read_batches(rows.with_format("arrow").iter(BATCH_ROWS), label)
