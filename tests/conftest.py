import gc
import os

import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Or PoCL compiles each kernel again for each work-group size.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")

#: They begin first, so that no core is left to finish one of them alone.
LONG_FILES = ("test_arm.py", "test_corpus.py", "test_install.py")

pytest.register_assert_rewrite("support")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--share", type=int, default=1, metavar="N", help="run only every Nth test")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    items[:] = sorted(items[:: config.getoption("share")], key=lambda item: item.path.name not in LONG_FILES)


def pytest_collection_finish():
    threadpool_limits(1, "blas")  # its threads spin on the cores that other tests need
    gc.freeze()  # or each full collection would walk thousands of cases
