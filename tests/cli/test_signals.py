import signal
import time

import pytest

from tilert.cli.signals import unwinding_on_signals


class SignalledWhenDeleted:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


def wait_after_a_lost_exit():
    with unwinding_on_signals():
        SignalledWhenDeleted()
        for _ in range(3000):
            time.sleep(0.01)


def test_an_exit_that_a_destructor_drops_is_raised_again(monkeypatch):
    dropped = []
    monkeypatch.setattr("sys.unraisablehook", lambda report: dropped.append(report.exc_value.code))
    with pytest.raises(SystemExit) as caught:
        wait_after_a_lost_exit()
    assert dropped == [caught.value.code] == [128 + signal.SIGTERM]
