# CleanRL's defaults and behaviour, for ppo_continuous_action.py. docs/coming-from.md lists what still differs.
num_envs: 1
num_steps: 2048
num_minibatches: 32
update_epochs: 10
stagger_episodes: false
learning_rate: 3e-4
critic_lr_scale: 1
anneal_lr: true
gamma: 0.99
gae_lambda: 0.95
bootstrap_truncation: false
recompute_gae: false
norm_adv: true
clip_coef: 0.2
clip_vloss: true
ent_coef: 0
vf_coef: 0.5
bound_coef: 0
max_grad_norm: 0.5
hidden_sizes: [64, 64]
activation: tanh
layer_norm: false
init_logstd: 0
anneal_std: false
norm_obs: true
norm_reward: true
rescale_actions: false
