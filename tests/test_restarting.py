import asyncio

from inferd import restarting


def test_a_loop_that_fails_is_logged_and_starts_again(monkeypatch, caplog):
    monkeypatch.setattr(restarting, "_FIRST_PAUSE", 0)
    errors = [KeyError("first"), UnicodeError("second")]

    async def loop():
        if errors:
            raise errors.pop(0)

    asyncio.run(restarting.keep_running("scanning", loop))
    assert [record.exc_info[0] for record in caplog.records] == [KeyError, UnicodeError]
