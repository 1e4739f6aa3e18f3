"""A signal that comes while an earlier one is being answered."""

import signal

import pytest

from cleanrl_utils.base.errors import Interrupted
from cleanrl_utils.base.signals import StopSignals


@pytest.mark.parametrize(("second", "cleans_up"), [(signal.SIGTERM, True), (signal.SIGINT, False)])
def test_only_ctrl_c_cuts_short_the_cleanup_after_a_sigterm(second, cleans_up):
    cleaned = False
    with StopSignals(), pytest.raises(Interrupted):
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(second)
            cleaned = True
    assert cleaned == cleans_up


def test_a_swallowed_sigterm_does_not_mute_the_next():
    with StopSignals():
        for _ in range(2):
            with pytest.raises(Interrupted):
                signal.raise_signal(signal.SIGTERM)
