"""Step Gymnasium environments in a batch, on one core or several.

The extra cores are forked processes that share the step's arrays. Python threads are no use here: a fast simulator
spends longer passing the GIL around than it does without it.
"""

import gc
import math
import mmap
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.base.curriculum import set_progress
from cleanrl_utils.base.errors import RunError, UsageError, first_line
from cleanrl_utils.base.info import info_numbers, one_reward, stack_info, success_of
from cleanrl_utils.base.layers import time_limit
from cleanrl_utils.base.seeding import seed_everything
from cleanrl_utils.base.signals import STOP_SIGNALS, end_with_parent, kill_descendants
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs.inspection import OLD_API, check_observation
from cleanrl_utils.envs.mask_reader import refuse_late_mask, seeks_mask
from cleanrl_utils.envs.registry import is_dm_suite
from cleanrl_utils.envs.vector import Envs, Step
from cleanrl_utils.spaces.encoded import Encoded, outline
from cleanrl_utils.spaces.masks import LEGAL

STEP, RESET, CLOSE, RESTART, KEEP_INFO, PROGRESS = range(6)
ONE_NUMBER = (float, int, np.number)
SPIN_SECONDS = 3e-4  # how long to poll before sleeping: waking a process takes as long as several MuJoCo steps


def _shared(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    count = math.prod(shape)
    return np.frombuffer(mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize)), dtype, count).reshape(shape)


def _wait(semaphore: Any, is_alive: Callable[[], bool]) -> bool:
    """Take the semaphore, or return False if the process that should release it has died."""
    deadline = time.perf_counter() + SPIN_SECONDS
    while time.perf_counter() < deadline:
        if semaphore.acquire(False):
            return True
        os.sched_yield()
    while not semaphore.acquire(timeout=0.5):
        if not is_alive():
            return False
    return True


def _what_it_raised(error: BaseException) -> RunError:
    is_old = "expected 5, got 4" in str(error)
    hint = f". Its step returns four values. {OLD_API}" * is_old
    return RunError(f"the environment raised {first_line(error)}{hint}")


def _become_a_worker() -> None:
    """The parent saves the run and then ends its workers. One that hangs must not outlive a parent that is killed."""
    end_with_parent()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # SIG_IGN would pass to any program that an environment starts
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


class GymEnvs(Envs):
    def __init__(self, first: gym.Env, make_env: Callable[[], gym.Env], processes: int, args: ScriptArgs) -> None:
        super().__init__(num_envs := args.num_envs, first.observation_space, first.action_space)
        self.max_episode_steps = time_limit(first)
        self._obs = _shared((num_envs, *self.observation_space.shape), self.observation_space.dtype)
        self._final_obs = _shared(self._obs.shape, self._obs.dtype)
        self._actions = _shared((num_envs, *self.action_space.shape), self.action_space.dtype)
        self._reward, self._success = _shared((2, num_envs), np.float64)
        self._terminated, self._truncated, self._chosen = _shared((3, num_envs), bool)
        self._mask_size = self.observation_space.mask_size if isinstance(first.observation_space, Encoded) else 0
        self._legal = _shared((num_envs, self._mask_size), bool)
        self.legal = self._legal.copy() if self._mask_size else None
        self._nobody, self._any_step_succeeds = self.idle, args.success_at == "any"
        self._found_no_mask = seeks_mask(args, first) and not getattr(self.observation_space, "mask_size", 0)
        self._seeds = _shared((num_envs,), np.int64)
        self._progress = _shared((1,), np.float64)
        self._order, self._has_failed = _shared((2, 1), np.int64)
        own, *shares = (part.tolist() for part in np.array_split(np.arange(num_envs), processes))
        self._envs = {0: first}
        self._workers: list[tuple[Any, Any, Any, Any]] = []
        self._has_stepped = False
        try:
            for share in shares:
                self._start_worker(share, make_env)
            self._add_environments(own[1:], make_env)
        except BaseException:
            self.close()
            raise

    def _add_environments(self, indices: list[int], make_env: Callable[[], gym.Env]) -> None:
        """Each must be an object of its own, with the spaces of the first."""
        made = {id(env.unwrapped) for env in self._envs.values()}
        for index in indices:
            self._envs[index] = env = make_env()
            if id(env.unwrapped) in made:
                raise UsageError("every call gave the same environment object. Make a new one in each call.")
            made.add(id(env.unwrapped))
            first, this = (f"{outline(e.observation_space)} and {e.action_space}" for e in (self, env))
            if first != this or env.observation_space.dtype != self.observation_space.dtype:
                types = self.observation_space.dtype, env.observation_space.dtype
                raise UsageError(
                    f"copies of the environment have different spaces: {types[0]} {first} in the first, "
                    f"{types[1]} {this} in another. Give them all the same."
                )

    def _start_worker(self, share: list[int], make_env: Callable[[], gym.Env]) -> None:
        context = multiprocessing.get_context("fork")
        go, done, (ours, theirs) = context.Semaphore(0), context.Semaphore(0), context.Pipe()
        process = context.Process(target=self._work, args=(share, make_env, go, done, theirs, os.getpid()))
        process.start()  # not as a daemon, which may not start processes of its own
        self._workers.append((process, go, done, ours))

    def _work(self, share: list[int], make_env: Any, go: Any, done: Any, pipe: Any, parent: int) -> None:
        _become_a_worker()
        try:
            seed_everything((int(np.random.randint(2**31)) + share[0]) % 2**32)  # a fork seeds `random` by chance
            self._add_environments(share, make_env)
            parents_own = self._envs.pop(0)  # noqa: F841  # kept alive, since its finaliser is the parent's to run
            while _wait(go, lambda: os.getppid() == parent) and (order := self._order[0]) != CLOSE:
                if order == RESET:
                    seed_everything(int(self._seeds[share[0]]))  # or every worker would repeat the parent's numbers
                if order == KEEP_INFO:
                    self.info_keys = pipe.recv()
                values = self._carry_out(order)
                done.release()
                if values:
                    pipe.send(values)
            for env in self._envs.values():
                env.close()
        except (Exception, SystemExit) as error:
            ours = isinstance(error, UsageError | RunError) and error.__cause__ is None
            pipe.send((error, None) if ours else (_what_it_raised(error), traceback.format_exc()[-8000:]))
            self._has_failed[0] = True
            done.release()

    def _carry_out(self, order: int) -> list[dict[str, Any]]:
        """For this process's environments. A step returns each one's values of the info keys, if there are any."""
        if order == STEP:
            return self._step_own()
        for index, env in self._envs.items():
            if order == PROGRESS:
                set_progress(env, float(self._progress[0]))
            if order == RESET or (order == RESTART and self._chosen[index]):
                obs, info = env.reset(seed=int(self._seeds[index])) if order == RESET else env.reset()
                check_observation(obs, self.observation_space)
                self._obs[index] = obs
                if self._mask_size:
                    self._legal[index] = info[LEGAL]
        return []

    def _step_own(self) -> list[dict[str, Any]]:
        observations, rewards, values = self._obs, self._reward, []
        shape, keys = self._obs.shape[1:] if self._has_stepped else None, self.info_keys
        actions = self._actions.copy()  # an environment may keep its action
        for index, env in self._envs.items():
            obs, reward, terminated, truncated, info = env.step(actions[index])
            if getattr(obs, "shape", ()) != shape:  # so the first step is checked in full, and later ones by shape
                check_observation(obs, self.observation_space)
                if self._found_no_mask:
                    refuse_late_mask(info)
            rewards[index] = reward if isinstance(reward, ONE_NUMBER) else one_reward(reward)
            if keys:
                values.append(info_numbers(info, keys))
            if terminated or truncated or self._any_step_succeeds:
                self._success[index] = np.fmax(self._success[index], success_of(info))
            if terminated or truncated:
                self._terminated[index], self._truncated[index] = terminated, truncated
                self._final_obs[index] = obs
                obs, info = env.reset()
            observations[index] = obs
            if self._mask_size:
                self._legal[index] = info[LEGAL]
        self._has_stepped = True
        return values

    def _command(self, order: int) -> list[dict[str, Any]]:
        self._order[0] = order
        for _, go, _, _ in self._workers:
            go.release()
        try:
            values = self._carry_out(order)
        except (RunError, UsageError):
            raise
        except (Exception, SystemExit) as error:
            raise _what_it_raised(error) from error
        for process, _, done, pipe in self._workers:
            if not _wait(done, process.is_alive):
                raise RunError(
                    f"an environment worker died (exit code {process.exitcode}). "
                    "If memory did not run out, try --num-threads 1, which steps the environments in this process."
                )
            if (order == STEP and self.info_keys) or (self._has_failed[0] and pipe.poll()):
                message = pipe.recv()
                if isinstance(message, tuple):
                    failure, trace = message
                    raise failure from (RuntimeError(f"in a worker:\n{trace}") if trace else None)
                values += message
        self.legal = self._legal.copy() if self._mask_size else None
        return values

    def keep_info(self, *keys: str) -> None:
        super().keep_info(*keys)
        if keys:
            for *_, pipe in self._workers:
                pipe.send(self.info_keys)
            self._command(KEEP_INFO)

    def set_progress(self, share: float) -> None:
        self._progress[0] = share
        self._command(PROGRESS)

    def _as_one(self) -> gym.Env:
        return self._envs[0]

    def _reset(self, seeds: Sequence[int]) -> np.ndarray:
        self._seeds[:] = seeds
        self._command(RESET)
        return self._obs.copy()

    def _restart(self, chosen: np.ndarray) -> np.ndarray:
        self._chosen[:] = chosen
        self._command(RESTART)
        return self._obs[chosen]

    def _step(self, actions: np.ndarray) -> Step:
        self._actions[:] = actions
        self._terminated[:] = self._truncated[:] = False
        if values := self._command(STEP):
            self.info = stack_info(values)
        self.idle = self._nobody
        ended = self._terminated.copy(), self._truncated.copy()
        return Step(self._obs.copy(), self._reward.copy(), *ended, self._final_obs.copy())

    def retire(self) -> None:
        first = self._envs.pop(0)
        self.close()
        self._envs = {0: first}
        if (spec := first.unwrapped.spec) and is_dm_suite(spec):  # those are large, and refer to themselves
            gc.collect()

    def close(self) -> None:
        self._order[0] = CLOSE
        for _, go, _, _ in self._workers:
            go.release()
        for process, *_ in self._workers:
            process.join(timeout=2)
            if process.is_alive():
                kill_descendants(process.pid)
                process.kill()
            process.join()
        for env in self._envs.values():
            with suppress(Exception):  # an environment that has failed may fail again, and hide the first error
                env.close()
        self._workers, self._envs = [], {}
