"""The lines that a run prints while it trains."""

from types import SimpleNamespace

from cleanrl_utils.base import progress


def test_the_time_left_forgets_a_slow_start(monkeypatch, capsys):
    bar = progress.ProgressBar(100_000)
    lines = [(1, 1000), (61, 2000), (71, 12_000), (81, 22_000)]  # a minute of compiling, then 1,000 steps a second
    for seconds, step in lines:
        monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda now=seconds: now))
        bar.show(step, None, step / seconds)
    left = [line.split()[-2] for line in capsys.readouterr().out.splitlines()]
    assert left == ["0:01:39", "1:38:00", "0:01:28", "0:01:18"]
