"""The bookkeeping of moves, the pool and the statistics, each against a reference that shares no code with it."""

import numpy as np
import pytest
import torch
from helpers import refusal
from scipy import stats

pettingzoo = pytest.importorskip("pettingzoo", reason="needs the multi-agent extra")
pytest.importorskip("mpe2", reason="needs the multi-agent extra")

import small_games  # noqa: E402

from cleanrl import ppo_multi_agent as script  # noqa: E402
from cleanrl_utils.multi_agent.game import REWARD, TERMINATED, TRUNCATED  # noqa: E402
from cleanrl_utils.multi_agent.matches import interval  # noqa: E402
from cleanrl_utils.multi_agent.sides import find_sides, play_at_random, result_of  # noqa: E402
from cleanrl_utils.script import as_one_env, make_games  # noqa: E402


def reference_advantages(life, gamma, gae_lambda):
    """Of consecutive moves of one agent, as the double sum. A state's value is the sine of its observation."""
    deltas = [r + gamma * np.sin(after) * (end != "terminated") - np.sin(obs) for obs, r, after, end in life]
    return [sum((gamma * gae_lambda) ** k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(life))]


@pytest.mark.parametrize("num_steps", [1, 9])
@pytest.mark.parametrize("game", [small_games.ParallelDiary, small_games.TurnDiary])
def test_every_move_is_learned_from_once_with_the_advantage_of_its_agents_own_steps(game, num_steps):
    lives, scales = [], {"norm_obs": False, "norm_reward": False}
    args = script.Args(
        num_envs=3, num_steps=num_steps, gamma=0.8, gae_lambda=0.7, self_play=False, num_threads=1, **scales
    )
    with make_games(lambda args: as_one_env(game(lives), args), args) as games:
        lives.clear()
        learners = [script.Learner(team, games, args) for team in games.teams]
        games.reset([1, 2, 3])
        seating, learned, endings = script.Seating(script.Pool(games.teams, args), games, args), [], set()
        for _ in range(180 // num_steps):
            found = {}
            for _, rollout in script.collect_rollout(learners, seating, games, args):
                advantages, _ = script.estimate_advantages(lambda obs: obs[:, 0].sin(), rollout, args)
                found |= zip(rollout.moves.obs[:, 0].tolist(), advantages.tolist())
            expected = {}
            for life in lives:
                moves = [move for move in life if float(np.float32(move[0])) in found]
                expected |= zip([float(np.float32(move[0])) for move in moves], reference_advantages(moves, 0.8, 0.7))
                endings |= {move[3] for move in moves}
            assert found == pytest.approx(expected, abs=1e-5)
            learned += found
    closed = {float(np.float32(move[0])) for life in lives for move in (life if life[-1][3] else life[:-1])}
    assert len(learned) == len(set(learned)) > 400 and closed <= set(learned)
    assert endings == {None, "terminated", "truncated"}


@pytest.mark.parametrize("env_id", ["mpe/simple_tag-v4", "mpe/simple_speaker_listener-v4", "classic/rps-v2"])
def test_a_game_without_its_checks_gives_what_pettingzoos_own_loop_does(env_id):
    game, plain = script.make_env(script.Args(env_id=env_id)), pettingzoo.make("parallel", env_id)
    (row, _), (obs, _), layout = game.reset(seed=3), plain.reset(seed=3), game.layout
    total, returns = 0.0, 0.0
    while plain.agents:
        moves = game.action_space.sample()
        row, reward, terminated, truncated, _ = game.step(moves)
        obs, rewards, *_ = plain.step(dict(zip(layout.names, moves.astype(int))))
        for place, name in enumerate(layout.names):
            assert np.array_equal(row[layout.obs[place]], layout.observation_spaces[place].encode(obs[name]))
            assert game.outcome[REWARD, place] == rewards[name]
        assert game.critic != "state" or np.array_equal(row[layout.state], plain.state())
        assert (terminated, truncated) == (False, not plain.agents)
        total, returns = total + reward, returns + np.mean(list(rewards.values()))
    assert total == pytest.approx(returns) and game.outcome[TRUNCATED].all()


def test_a_time_limit_truncates_everyone_and_keeps_the_rewards_that_were_waiting():
    lives = []
    game = as_one_env(small_games.TurnDiary(lives), script.Args(max_episode_steps=3, critic="all"))
    cut = 0
    for seed in range(30):
        lives.clear()
        game.reset(seed=seed)
        paid, open_moves, steps, ended = 0.0, np.zeros(4, bool), 0, False
        while not ended:
            open_moves[game.env.possible_agents.index(game.env.agent_selection)] = True
            _, _, terminated, truncated, _ = game.step(game.action_space.sample())
            paid += game.outcome[REWARD] @ open_moves
            open_moves &= game.outcome[TERMINATED] + game.outcome[TRUNCATED] == 0
            steps, ended = steps + 1, terminated or truncated
        assert steps <= 3 and not open_moves.any()
        cut += steps == 3 and truncated
    assert cut > 15


def test_what_each_critic_reads_and_that_no_actor_reads_it():
    for critic, shared in {"state": 54, "all": 54, "own": 0}.items():
        args = script.Args(critic=critic)
        game = script.make_env(args)
        (team,), (row, _) = game.layout.teams(args), game.reset(seed=0)
        everything = np.concatenate([game.env.observe(agent) for agent in game.env.agents])
        assert np.array_equal(row[team.inputs[1]], np.r_[everything[18:36], 0, 1, 0, everything[:shared]])
        agent, inputs = script.Agent(team, args), torch.randn(4, team.input_size, requires_grad=True)
        (gradient,) = torch.autograd.grad(agent.get_outputs(inputs, None).sum(), inputs)
        assert gradient.any(0).tolist() == [True] * 21 + [False] * shared


def test_the_pool_is_bounded_and_a_fair_sample_of_all_earlier_policies():
    args = script.Args(env_id="classic/rps-v2", self_play=True, pool_size=3, hidden_sizes=(1,), layer_norm=False)
    teams = script.make_env(args).layout.teams(args)
    pool, policy, kept = script.Pool(teams, args), script.Policy(teams[0], args), []
    np.random.seed(0)
    for _ in range(150):
        pool.offered.zero_()
        for age in range(1, 11):
            policy.agent.actor[0].bias.data.fill_(age)
            pool.offer([policy])
        kept += [int(member[0].agent.actor[0].bias.item()) for member in pool.earlier]
    assert len(kept) == 450 and stats.chisquare(np.bincount(kept, minlength=11)[1:]).pvalue > 0.01
    assert not pool.members[0][0].agent.actor[0].bias.any()


def test_only_the_learners_moves_are_learned_from_and_seats_go_by_their_shares():
    args = script.Args(num_envs=16, num_steps=100, pool_share=0.6, random_share=0.25, num_threads=1, norm_reward=False)
    with make_games(lambda args: as_one_env(small_games.Nim(stones=1), args), args) as games:
        learners, pool = [script.Learner(games.teams[0], games, args)], script.Pool(games.teams, args)
        pool.offer([learners[0].policy])
        games.reset(list(range(16)))
        np.random.seed(0)
        ((_, rollout),) = script.collect_rollout(learners, script.Seating(pool, games, args), games, args)
        episodes, charts = games.take_episodes(), games.take_charts()
    # A game is the first player's one move, which wins. The learner makes it, except when it is second to the pool.
    assert len(rollout.moves.obs) / 1600 == pytest.approx(0.7, abs=0.04) and (rollout.rewards[rollout.real] == 1).all()
    assert len(episodes) / 1600 == pytest.approx(0.15, abs=0.03)
    assert charts["charts/win_rate_random"] == pytest.approx(np.mean([each.total_reward == 1 for each in episodes]))
    assert charts["charts/win_rate_pool"] + charts["charts/loss_rate_pool"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("env_id", "sides"),
    {
        "mpe/simple_spread-v4": (0, 0, 0),
        "mpe/simple_crypto-v3": (0, 1, 1),
        "mpe/simple_world_comm-v3": (0, 0, 0, 0, 1, 1),
        "classic/rps-v2": (0, 1),
    }.items(),
)
def test_sides_are_found_in_pettingzoos_games(env_id, sides):
    game = script.make_env(script.Args(env_id=env_id))
    assert find_sides(*play_at_random(game), game.layout.names) == sides


def test_sides_are_found_from_returns_and_not_from_noise():
    generator, no_steps = np.random.default_rng(0), np.zeros((0, 4))

    def sides_of(changes, returns):
        return find_sides(changes, returns, [f"player_{place}" for place in range(returns.shape[1])])

    assert sides_of(no_steps, np.eye(4)[generator.integers(4, size=300)]) == (0, 1, 2, 3)  # a race
    assert sides_of(no_steps, np.array([[1.0, -1, 1, -1], [0, 0, 0, 0]])) == (0, 1, 0, 1)  # one decided game
    assert sides_of(no_steps, np.zeros((5, 4))) == sides_of(no_steps, no_steps) == (0, 0, 0, 0)
    for _ in range(30):
        assert not any(sides_of(generator.normal(size=(1000, 20)), generator.normal(size=(40, 20))))


def test_a_result_goes_by_each_sides_mean():
    sides = np.array([0, 0, 1, 2])
    assert [result_of(np.array([3.0, 0, 2, 1]), sides, side) for side in range(3)] == [-1, 1, -1]
    assert [result_of(np.array([0.1 + 0.2, 0.3, 0.3, 0]), sides, side) for side in range(3)] == [0, 0, -1]


def test_the_interval_is_scipys():
    for count, games in ((0, 10), (10, 10), (37, 100), (1, 1)):
        assert interval(count, games) == pytest.approx(stats.binomtest(count, games).proportion_ci(method="wilson"))


def test_an_illegal_action_is_refused_before_the_game_sees_it():
    game = script.make_env(script.Args(env_id="classic/tictactoe-v3"))
    game.reset(seed=0)
    game.step(np.array([4.0, 0]))
    for action in (4, 9, -1):
        assert f"player_2 was given the illegal action {action}" in refusal(game.step, np.array([0.0, action]))
