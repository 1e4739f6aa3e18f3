#!/usr/bin/env bash
# Run the atari suite at the defaults, and compare it with published scores. Arguments go to the launcher.
set -e
cd "$(dirname "$0")/.."
python -m cleanrl_utils.benchmark --suite atari --num-seeds 3 --workers 2 \
    --command "python cleanrl/ppo_atari.py --runs-dir runs/atari" "$@"
python -m cleanrl_utils.compare --runs-dir runs/atari --reference benchmark/reference_scores.csv \
    --output-filename runs/atari/compare.png
