"""The lines that a run prints while it trains."""

from types import SimpleNamespace

from cleanrl_utils.base import progress


def test_the_time_left_forgets_a_slow_start(monkeypatch, capsys):
    clock = [0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    bar = progress.ProgressBar(100_000)
    lines = [(1, 1000), (61, 2000), (71, 12_000), (81, 22_000)]  # a minute of compiling, then 1,000 steps a second
    for seconds, step in lines:
        clock[0] = seconds
        bar.show(step, None, step / seconds)
    left = [line.split()[-2] for line in capsys.readouterr().out.splitlines()]
    assert left == ["0:01:39", "0:49:49", "0:01:28", "0:01:18"]
