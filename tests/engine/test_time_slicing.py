import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

from support.tiny import write_tiny_gguf

import llathe
from llathe.backends.reference.program import ReferenceProgram
from llathe.engine.scheduling.time_slicing import TimeSlicer


def test_engines_alternate_and_never_step_together(tmp_path, monkeypatch):
    run, stepping, order = ReferenceProgram.run, threading.Lock(), []

    def watched(program, batch):
        assert stepping.acquire(blocking=False)
        order.append(program)
        time.sleep(0.002)
        stepping.release()
        return run(program, batch)

    def generate(model):
        return model.generate("a", max_tokens=100, seed=1, ignore_eos=True, speculate=False).tokens

    monkeypatch.setattr(ReferenceProgram, "run", watched)
    path = write_tiny_gguf(tmp_path / "tiny.gguf")
    with (
        llathe.load(path, device="reference") as one,
        llathe.load(path, device="reference") as other,
        ThreadPoolExecutor(2) as pool,
    ):
        one.engine.time_slicer = other.engine.time_slicer = TimeSlicer(seconds=0)
        first, second = pool.map(generate, [one, other])
        assert len(list(groupby(order))) > 20
        assert first == second == generate(one) == generate(other)
