from inferd.repository.history import CRASH_WINDOW_SECONDS, CrashRecord


def test_old_crashes_do_not_count():
    record = CrashRecord()
    assert [record.add(now) for now in (0, 0, 20, CRASH_WINDOW_SECONDS + 5)] == [1, 2, 3, 2]


def test_kills_count_once_a_second_and_until_a_success_unless_one_request_was_killed_twice():
    record = CrashRecord()
    assert [record.add(now, was_kill=True) for now in (0, 0.1, 0.2, 5)] == [1, 1, 1, 2]
    assert record.add(5.1, was_kill=True, is_second=True) == 3
    record.note_success()
    assert record.add(9) == 2
