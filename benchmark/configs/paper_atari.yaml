# The Atari settings of the PPO paper (arXiv 1707.06347, table 5), for ppo_atari.py.
total_timesteps: 10_000_000
num_envs: 8
num_steps: 128
num_minibatches: 4
update_epochs: 3
learning_rate: 2.5e-4
anneal_lr: true
gamma: 0.99
gae_lambda: 0.95
clip_coef: 0.1
anneal_clip: true
clip_vloss: false
ent_coef: 0.01
vf_coef: 2 # the paper's 1, as our value loss has a factor of one half
bootstrap_truncation: false
recompute_gae: false
norm_obs: false
bfloat16: false
