import sys

import pytest
from scaffold import PRELUDE, run_python

ORDERS = ["import threadpoolctl, rowband\n", "import rowband, threadpoolctl\n"]
OURS = """
def ours():
    (info,) = (i for i in threadpoolctl.threadpool_info() if i["user_api"] == "rowband")
    return info
"""


@pytest.mark.parametrize("imports", ORDERS)
def test_the_pool_is_seen_before_any_call(imports):
    code = """
        assert (ours()["num_threads"], ours()["version"]) == (1, rowband.__version__)
        assert "rowband" not in type(threadpoolctl.__loader__).__module__
    """
    run_python(code, prelude=imports + OURS, ROWBAND_NUM_THREADS="1")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("imports", ORDERS)
def test_a_limit_binds_plans_made_earlier_and_ends_with_its_block(imports):
    code = """
        import os
        layer, x = conv(64, 64), noise(64, 100, 100)
        plan, expected = layer.plan(x.shape, machine=machine(cores=4)), layer(x, threads=1)

        def threads_after_a_call():
            assert np.array_equal(layer(x, plan=plan), expected)
            return len(os.listdir("/proc/self/task"))

        for limit, api in ((1, None), (2, "rowband")):
            with threadpoolctl.threadpool_limits(limit, api):
                assert threads_after_a_call() == ours()["num_threads"] == limit
        assert threads_after_a_call() == 4
    """
    run_python(code, prelude=imports + OURS + PRELUDE, OMP_NUM_THREADS="1")
