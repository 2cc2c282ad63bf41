import pytest

from llathe.engine.scheduling.chunking import MIN_CHUNK, ChunkSizer


def settle(sizer, tokens_a_second):
    for _ in range(12):
        sizer.observe(sizer.chunk, 0.01 + sizer.chunk / tokens_a_second)
    return sizer.chunk


@pytest.mark.parametrize(("speed", "chunk"), [(5, MIN_CHUNK), (500, 95), (10**6, 512)])
@pytest.mark.parametrize("earlier_speed", [5, 10**6])
def test_chunks_settle_at_a_fifth_of_a_second(earlier_speed, speed, chunk):
    sizer = ChunkSizer(512)
    settle(sizer, earlier_speed)
    assert settle(sizer, speed) == pytest.approx(chunk, abs=1)


def test_compiling_and_tiny_steps_do_not_spoil_the_estimate():
    sizer = ChunkSizer(512)
    chunk = settle(sizer, 500)
    sizer.observe(3, 1.0)
    sizer.observe(9, 0.05)
    assert sizer.chunk == chunk
    sizer.observe(chunk, 5.0)
    assert sizer.chunk == chunk // 2
    sizer.observe(sizer.chunk, 0.01 + sizer.chunk / 500)
    assert sizer.chunk > 0.9 * chunk
