"""PettingZoo games: as one Gymnasium environment, as a batch, and as matches between trained policies."""
