# The variants as SSS135/ppo-pytorch mixes them, for ppo_continuous_action.py and ppo_qrnn.py.
barron_alpha_c: [1.5, 1]
advantage_scaled_clip: true
constraint: [kl, clip]
clip_coef: 0.1
clip_vloss: true
