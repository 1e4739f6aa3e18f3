#!/usr/bin/env bash
# Run the dm_control suite at the defaults, and compare it with published scores. Arguments go to the launcher.
set -e
cd "$(dirname "$0")/.."
python -m cleanrl_utils.benchmark --suite dm_control --num-seeds 3 --workers 2 \
    --command "python cleanrl/ppo_continuous_action.py --runs-dir runs/dm_control" "$@"
python -m cleanrl_utils.compare --runs-dir runs/dm_control --reference benchmark/reference_scores.csv \
    --output-filename runs/dm_control/compare.png
