"""The cases that need PyTorch itself on a GPU, which the stand-in driver cannot run."""

import numpy as np
import torch

from atca import Engine, Module
from atca.gpu_check.libraries import Library

_FIELDS = np.sin(np.linspace(0, 4 * np.pi, 512, endpoint=False, dtype=np.float32)).reshape(2, 1, 256)


def in_a_compiled_loop_on_a_side_stream(library: Library, engine: Engine) -> None:
    module = Module(engine.name)
    loop = torch.compile(lambda u: module(module(u)), fullgraph=True, backend="eager")
    with library.side_stream():
        found = library.download(loop(library.upload(_FIELDS)))
    np.testing.assert_array_equal(found, engine.rollout(_FIELDS, 2).prediction[:, 1], strict=True)


def with_a_fault_that_a_later_call_reports(library: Library, engine: Engine) -> None:
    module = Module(engine.name, uniform=0)
    module(library.upload(_FIELDS * np.float32("nan")))
    np.testing.assert_raises(FloatingPointError, module.synchronize)


def through_a_forced_rollout(library: Library, engine: Engine) -> None:
    viscosities = np.linspace(0.002, 0.005, 4, dtype=np.float32)
    found = engine.rollout(library.upload(_FIELDS), 4, every=2, forcing={"nu": library.upload(viscosities)})
    expected = engine.rollout(_FIELDS, 4, every=2, forcing={"nu": viscosities})
    np.testing.assert_array_equal(library.download(found.prediction), expected.prediction, strict=True)


CASES = [in_a_compiled_loop_on_a_side_stream, with_a_fault_that_a_later_call_reports, through_a_forced_rollout]
