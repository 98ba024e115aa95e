"""Parquet files as the library `datasets` writes them."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from support import picture


def cell(data=None, path=None):
    return {"bytes": data, "path": path}


def image(seed=0, format="JPEG", size=(48, 32), path=None):
    return cell(picture(*size, seed=seed, format=format), path)


def class_label(*names):
    return {"names": list(names), "_type": "ClassLabel"}


def write_table(path, columns, features=None, **options):
    """`columns` are lists or Arrow arrays, and `features` what `datasets` says of some."""
    table = pa.table(columns)
    if features:
        said = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": said})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)
    return Path(path)
