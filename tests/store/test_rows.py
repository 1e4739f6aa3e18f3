"""A replay buffer's rows come back as they were at the checkpoint, whenever the process was killed."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import refusal

from cleanrl_utils.store import rows as stored
from cleanrl_utils.store.rows import StoredRows

FOLDER = Path("replay")


def contents(table):
    return table.take(np.arange(len(table)))


def restored(listing, capacity=20, on_disk=True, folder=FOLDER):
    table = StoredRows(capacity, 2, 7, on_disk)
    table.load_state_dict(listing)
    table.read(folder)
    return table


@pytest.mark.parametrize("seed", range(6))
def test_any_history_of_saves_and_kills_gives_back_the_newest_rows(seed, monkeypatch):
    monkeypatch.setattr(stored.os, "fsync", lambda _: None)
    rng, capacity = np.random.default_rng(seed), [7, 20, 500][seed % 3]
    table, history = StoredRows(capacity, 2, 7, True), np.zeros((0, 2), np.float32)
    listing, saved, kills = table.state_dict(), history, 0
    for _ in range(150):
        state, before = table.state_dict(), history
        table.append(new := rng.normal(size=(rng.integers(1, 8), 2)).astype(np.float32))
        history = np.concatenate([history, new])
        np.testing.assert_array_equal(contents(table), history[-capacity:])
        # A save of the state from before those rows, killed: after writing, after the checkpoint, at the end, or never.
        stage = rng.choice(["no save", "written", "listed", "tidied", "alive"], p=[0.6, 0.1, 0.1, 0.1, 0.1])
        if stage == "no save":
            continue
        written = table.write(state, FOLDER)
        if stage != "written":
            listing, saved = written, before
        if stage in ("tidied", "alive"):
            table.delete_unlisted(FOLDER)
            assert sum(path.stat().st_size for path in FOLDER.glob("*")) <= 8 * (capacity * 10 / 8 + 2)
        if stage != "alive":
            table, history, kills = restored(listing, capacity), saved, kills + 1
            np.testing.assert_array_equal(contents(table), saved[-capacity:])
    assert kills > 10 and len(listing["files"]) <= stored.FILES + 1


def test_a_save_writes_only_the_new_rows(monkeypatch):
    table, written, crc32 = StoredRows(100, 2, 7, True), [], stored.zlib.crc32
    monkeypatch.setattr(stored.zlib, "crc32", lambda data, start: written.append(data.nbytes) or crc32(data, start))
    for _ in range(9):
        table.append(np.ones((5, 2)))
        table.write(table.state_dict(), FOLDER)
    assert sum(written) == sum(path.stat().st_size for path in FOLDER.iterdir()) == 45 * 2 * 4


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: shutil.rmtree(path.parent), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is shorter"),
        (lambda path: path.write_bytes(b"x" + path.read_bytes()[1:]), "is damaged"),
    ],
)
def test_lost_rows_are_refused_unless_they_are_not_to_be_kept(harm, message, capsys):
    table = StoredRows(20, 2, 7, True)
    table.append(np.ones((7, 2)))
    listing = table.write(table.state_dict(), FOLDER)
    assert len(restored(listing, on_disk=False)) == 7
    assert "does not list all" in refusal(restored, listing | {"files": listing["files"][1:]})
    harm(min(FOLDER.iterdir()))
    assert message in (text := refusal(restored, listing)) and "--no-save-buffer" in text
    assert len(restored(listing, on_disk=False)) == 0 and message in capsys.readouterr().err
