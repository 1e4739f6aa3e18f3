"""How many cores a run may use."""

import os

from cleanrl_utils.base.jobs import available_cores
from cleanrl_utils.config.run_args import ScriptArgs

DEFAULT_MAX_THREADS = 4
ENVS_FOR_A_CORE = 4  # with fewer, a worker's share of a fast simulator is no longer than waking it


def thread_count(args: ScriptArgs) -> int:
    """--num-threads, or else the launcher's share in OMP_NUM_THREADS, or else as many cores as can be kept busy."""
    if args.num_threads:
        return args.num_threads
    share = os.environ.get("OMP_NUM_THREADS", "")
    useful = max(DEFAULT_MAX_THREADS, args.num_envs // ENVS_FOR_A_CORE)
    return min(available_cores(), int(share) if share.isdigit() and int(share) else useful)
