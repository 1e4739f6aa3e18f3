#!/usr/bin/env bash
# Run the classic suite at the defaults, and compare it with published scores. Arguments go to the launcher.
set -e
cd "$(dirname "$0")/.."
python -m cleanrl_utils.benchmark --suite classic --num-seeds 3 --workers 2 \
    --command "python cleanrl/ppo_continuous_action.py --runs-dir runs/classic" "$@"
python -m cleanrl_utils.compare --runs-dir runs/classic --reference benchmark/reference_scores.csv \
    --output-filename runs/classic/compare.png
