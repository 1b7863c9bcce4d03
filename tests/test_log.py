import logging

from inferd.log import ThrottledLog


def test_a_throttled_log_is_bounded_and_counts_what_it_left_out(caplog):
    log = ThrottledLog(logging.getLogger("test"), max_lines=2, period=60)
    for text, now in [("a", 0), ("a", 1), ("b", 2), ("c", 3), ("c", 59), ("a", 60)]:
        log.warning(text, now)
    assert caplog.messages == [
        "a",
        "b (1 more since the last such line were not logged)",
        "a (2 more since the last such line were not logged)",
    ]
