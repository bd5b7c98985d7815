"""Streams rows out of files and hub data sets, as they were written."""

from graftwork.data.readers.row import Row
from graftwork.data.readers.sources import read_rows

__all__ = ["Row", "read_rows"]
