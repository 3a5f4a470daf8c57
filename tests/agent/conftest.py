import functools
import io

import pytest

from simple_agent import connect


def connect_streaming(spec):
    from lessons.streaming import enable_streaming

    return enable_streaming(connect(spec), io.StringIO().write)


@pytest.fixture(params=[connect, connect_streaming], ids=["non-streaming", "streaming"])
def run_in_each_mode(request, run_agent):
    """Like run_agent, but parametrized over streaming and non-streaming."""
    return functools.partial(run_agent, connect=request.param)
