# An arm picks up a cube, on EnvPool's port of MuJoCo Playground's task, for ppo_continuous_action.py.
env_backend: envpool
env_id: PandaPickCube-v1
total_timesteps: 1_800_000
num_envs: 128
num_steps: 32
update_epochs: 4
gamma: 0.97
hidden_sizes: [128, 128]
eval_episodes: 100
