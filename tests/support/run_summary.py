"""A pytest plugin that says how many GPU tests ran, and what was skipped for want of a library."""

import re
from collections import Counter, defaultdict


def pytest_addoption(parser):
    parser.addoption("--gpu-log", metavar="FILE", help="append the name of each GPU test that ran to this file")


def missing_libraries(skipped):
    """A line for each library. A file that imports one at its top counts as one skip, whatever it holds."""
    tests, files = Counter(), defaultdict(set)
    for report in skipped:
        if found := re.search(r"could not import '(\w+)", str(report.longrepr)):
            tests[found[1]] += report.when != "collect"
            files[found[1]] |= {report.nodeid} if report.when == "collect" else set()
    for library, count in sorted(tests.items()):
        lost = [f"all of {name}" for name in sorted(files[library])] + [f"{count} single test(s)"] * bool(count)
        yield f"Skipped because {library} is missing: {', '.join(lost)}"


def pytest_terminal_summary(terminalreporter, config):
    if config.option.collectonly or hasattr(config, "workerinput"):  # pytest-xdist's controller reports for them all.
        return
    stats = terminalreporter.stats
    for line in missing_libraries(stats.get("skipped", [])):
        terminalreporter.write_line(line, yellow=True)
    reports = [*stats.get("passed", []), *stats.get("failed", [])]
    ran = [report.nodeid for report in reports if "gpu" in report.keywords]
    terminalreporter.write_line(f"{len(ran)} GPU test(s) ran" if ran else "No GPU test ran", yellow=not ran)
    if path := config.getoption("--gpu-log"):
        with open(path, "a") as log:
            log.writelines(f"{name}\n" for name in ran)
