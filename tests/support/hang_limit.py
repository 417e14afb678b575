"""A pytest plugin that ends a process whose test takes too long. Under xdist, the test fails and the others go on.

A kernel that hangs cannot be interrupted, and its caller may hold the GIL, so the watchdog is faulthandler's C thread.
"""

import faulthandler

import pytest


def pytest_addoption(parser):
    parser.addoption("--hang-seconds", type=float, default=120, help="end the process of a test that takes longer")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    faulthandler.dump_traceback_later(item.config.getoption("--hang-seconds"), exit=True, file=2)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()
