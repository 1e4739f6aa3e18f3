# CleanRL's defaults and behaviour, for ppo.py. docs/coming-from.md lists what still differs.
num_envs: 4
num_steps: 128
num_minibatches: 4
update_epochs: 4
learning_rate: 2.5e-4
gamma: 0.99
gae_lambda: 0.95
clip_coef: 0.2
clip_vloss: true
ent_coef: 0.01
vf_coef: 0.5
bootstrap_truncation: false
recompute_gae: false
hidden_sizes: [64, 64]
activation: tanh
layer_norm: false
norm_obs: false
norm_reward: false
centre_rewards: false
mask_actions: false
