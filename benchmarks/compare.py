"""Runs inferd side by side with the runtimes and the servers that a user might pick instead."""

import argparse
from fnmatch import fnmatch

from compare_runtimes import THREADS, compare_runtimes
from compare_servers import compare_servers
from compare_sizes import NAMES, compare_sizes
from picture_cost import time_pictures
from suite import SHARED, of_corpus, recent, standard

SERVERS = "servers"
PICTURES = "pictures"
RECENT = "recent"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    others = ", ".join((RECENT, *NAMES, SERVERS, PICTURES))
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"names of models, or of: {others}")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, action="append", help="for the models of one shape; 1 and 2 by default")
    parser.add_argument("--requests", type=int, help="for a quick look at sizes/*: at most so many in each row")
    arguments = parser.parse_args()

    def is_wanted(name: str) -> bool:
        return any(fnmatch(name, pattern) for pattern in arguments.patterns)

    entries = [*recent(), *standard(), *(of_corpus(SHARED) if (SHARED / "corpus").is_dir() else ())]
    if entries := [
        entry for entry in entries if is_wanted(entry.name) or (entry.is_recent and RECENT in arguments.patterns)
    ]:
        compare_runtimes(entries, arguments.rounds, tuple(arguments.threads or THREADS))
    compare_sizes([*filter(is_wanted, NAMES)], arguments.rounds, arguments.requests)
    if is_wanted(SERVERS):
        compare_servers(arguments.rounds)
    if is_wanted(PICTURES):
        time_pictures(SHARED / "corpus", arguments.rounds)


if __name__ == "__main__":
    main()
