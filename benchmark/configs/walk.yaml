# A legged robot learns to follow velocity commands, for ppo_continuous_action.py. See docs/robots.md.
env_id: Walk-v0
total_timesteps: 2_000_000
num_envs: 64
num_steps: 32
num_minibatches: 4
update_epochs: 4
gamma: 0.94 # a step's effects show within a stride
gae_lambda: 0.8
hidden_sizes: [128, 128]
init_logstd: -1.4 # bolder noise throws a stiff robot over
kl_limit: 0.05
eval_episodes: 100
