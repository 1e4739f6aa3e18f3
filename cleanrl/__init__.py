"""PPO, one algorithm a file."""
