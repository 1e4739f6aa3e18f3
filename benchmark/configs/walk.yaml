# A legged robot learns to follow velocity commands, for ppo_continuous_action.py. See docs/robots.md.
env_id: Walk-v0
total_timesteps: 1_500_000
num_envs: 128
num_steps: 32
num_minibatches: 8
update_epochs: 4
gamma: 0.97
hidden_sizes: [128, 128]
eval_episodes: 4
