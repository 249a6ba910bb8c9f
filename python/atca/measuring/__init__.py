"""`atca bench`, `atca eval` and `atca profile` as functions. They need PyTorch only for a rival that is a module."""

import contextlib
import os
import tempfile
from os import PathLike
from typing import Any

from atca import _labelled
from atca.__main__ import COMMAND
from atca._datafile import as_flags
from atca.measuring.records import record


def bench(model: str | PathLike[str], **flags: Any) -> dict[str, Any]:
    """Runs `atca bench`, and returns its JSON record.

    Each keyword is a flag: `batch=[1, 16]` is `--batch=1,16`, `time_stride=2` is `--time-stride=2`, and `cold=True` is
    `--cold`. The record's `answers` give the `verdict` and the `speed_up` against each rival. `data` may be an xarray
    Dataset, which is written to a temporary file.

    A rival in `against` may be a PyTorch module. It is then timed both in PyTorch and in the engine, and the faster
    counts. Unless it has been through `export`, it must take the same `[sample, channel, *space]` as the model.
    """
    return _record("bench", model, flags)


def eval(model: str | PathLike[str], **flags: Any) -> dict[str, Any]:
    """Runs `atca eval`, and returns its JSON record. The keywords are flags, as for `bench`."""
    return _record("eval", model, flags)


def profile(model: str | PathLike[str], **flags: Any) -> dict[str, Any]:
    """Runs `atca profile`, and returns its JSON record. The keywords are flags, as for `bench`."""
    return _record("profile", model, flags)


def _record(command: str, model: str | PathLike[str], flags: dict[str, Any]) -> dict[str, Any]:
    given = flags.get("against")
    rivals = list(given) if isinstance(given, list | tuple) else [given]
    # The modules go first, since a text may name any number of rivals, and a peer goes by its rival's number.
    modules = [rival for rival in rivals if callable(rival)]
    files = []
    peers = {}
    with contextlib.ExitStack() as stack:
        # The command has a process of its own, so a Dataset reaches it as a file.
        for name in [name for name, value in flags.items() if _labelled.is_dataset(value)]:
            copy = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), f"{name}.nc")
            flags[name].to_netcdf(copy)
            flags = flags | {name: copy}
        for number, module in enumerate(modules):
            from atca.measuring.module_rival import module_rival

            path, peers[number, "PyTorch"] = stack.enter_context(module_rival(module, model, flags))
            files.append(path)
        if modules:
            flags = flags | {"against": [*files, *(rival for rival in rivals if not callable(rival))]}
        return record(COMMAND, [command, *as_flags(flags), "--", os.fspath(model)], peers)
