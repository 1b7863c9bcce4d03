"""Runs the common list of cases on any installed driver: `python -m support.conformance ID`."""

import sys
import traceback
from collections import Counter

from inferd.graph.levels import required_level
from inferd.registry import open_driver
from support.driver_cases import OPTIONS, all_cases


def outcome(case, name):
    driver, graph = open_driver(name, OPTIONS), case.graph()
    if required_level(graph.nodes[0]).level > driver.feature_level:
        return "above its level"
    if driver.refusals(graph)[0]:
        return "refused"
    try:
        case.compare(name, graph)
    except Exception as error:
        print(case, *traceback.format_exception_only(error), file=sys.stderr)
        return "wrong"
    return "right"


if __name__ == "__main__":
    counts = Counter(outcome(case, sys.argv[1]) for case in all_cases())
    print(", ".join(f"{counts[each]} {each}" for each in ("right", "wrong", "refused", "above its level")))
    sys.exit(counts["wrong"] > 0 or counts["right"] == 0)
