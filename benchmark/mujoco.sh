#!/usr/bin/env bash
# Run the mujoco suite at the defaults, and compare it with published scores. Arguments go to the launcher.
set -e
cd "$(dirname "$0")/.."
python -m cleanrl_utils.benchmark --suite mujoco --num-seeds 3 --workers 2 \
    --command "python cleanrl/ppo_continuous_action.py --runs-dir runs/mujoco" "$@"
python -m cleanrl_utils.compare --runs-dir runs/mujoco --reference benchmark/reference_scores.csv \
    --output-filename runs/mujoco/compare.png
