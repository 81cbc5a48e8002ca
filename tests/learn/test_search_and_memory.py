"""The memory of right episodes, the search that reads it, and the loss that imitates it."""

import random
from collections import Counter
from dataclasses import replace

import pytest

import tiny
from claw.config.method import MethodConfig
from claw.config.schema import Config, HardwareConfig, ModelConfig, SamplingConfig, TrainConfig, Tuning
from claw.data.identity import Task
from claw.learn.examples import most_alike
from claw.learn.memory import Memory
from claw.learn.search import Search
from claw.model.loading.load import load_template
from claw.records import Completion, Episode, Failure, Group, Prompt, Turn
from claw.trainers.learner import Learner
from claw.trainers.local import LocalTrainer
from claw.trainers.ranks.wire import pack, unpack

METHOD = MethodConfig("test", rl_weight=0, opd_weight=0, imitation_weight=1)
CONFIG = Config(
    METHOD,
    model=ModelConfig(),
    hardware=HardwareConfig(),
    sampling=SamplingConfig(0.8),
    train=TrainConfig(tasks_per_step=4, episodes_per_task=8),
)


def task(number):
    return Task(number, "", f"task {number}" + " more" * number, ())


def episode(number, *replies, right=True, logprob=-1.0, outcome=None, stop="stop"):
    messages, turns = [{"role": "system", "content": "Be right."}], []
    for ids in replies or [(5,)]:
        messages = [*messages, {"role": "user", "content": task(number).content}]
        completion = Completion(ids, (logprob,) * len(ids), 0.8, 0, stop)
        turns.append(Turn(messages, Prompt((2, 3, 10 + number)), completion, str(ids)))
        messages = [*messages, turns[-1].message]
    return Episode(number, turns, success=right, outcome=float(right) if outcome is None else outcome)


def remembering(*steps):
    memory = Memory(seed=0)
    for episodes in steps:
        memory.introduce(task(one.task) for one in episodes)
        memory.keep([Group(list(episodes))])
    return memory


def kept(memory, number=0):
    return [completion.ids for _, completion in memory.records["", number].replies]


@pytest.mark.parametrize(
    ("worse", "better"),
    [
        (episode(0, (5,), logprob=-3), episode(0, (6,), logprob=-2)),
        (episode(0, (5, 5, 5)), episode(0, (6,))),
        (episode(0, (5,), (5,), logprob=-0.1), episode(0, (6,))),
        (episode(0, (5,), logprob=-0.1, stop="length"), episode(0, (6,))),
        (episode(0, (5,), logprob=-0.1, outcome=0.9), episode(0, (6,))),
        (episode(0, (5,), right=False, outcome=2), episode(0, (6,))),
    ],
)
def test_the_better_episode_is_kept_whenever_it_comes(worse, better):
    for steps in ([[worse, better]], [[worse], [better]], [[better], [worse]]):
        assert kept(remembering(*steps)) == [(6,)]


def test_training_on_a_lucky_reply_does_not_protect_it():
    lucky, learned = episode(0, (5,), logprob=-6), episode(0, (5,), logprob=-0.01)
    assert kept(remembering([lucky], [learned], [episode(0, (6,), logprob=-1)])) == [(6,)]


def test_mistakes_failures_and_held_out_turns_are_neither_imitated_nor_shown():
    detour, passing, failed = episode(0, (5,), (6,)), episode(1, (5,), (6,)), episode(2)
    detour.turns[0].verdict, passing.turns[1].skipped = -1, "held_out"
    failed.fail(Failure("judge_failed", ""))
    memory = remembering([detour, passing, failed, replace(episode(3), held_out=True), episode(4, (5,), (6,))])
    assert [kept(memory, number) for number in range(4)] == [[(6,)], [(5,)], [], [(5,)]]
    roles = [[message["role"] for message in record.example] for record in memory.records.values()]
    assert roles == [[], [], [], [], ["user", "assistant"] * 2]


def recalled(memory, *episodes):
    memory.keep([Group(list(episodes))])
    return {turns[0].prompt.ids[-1] - 10 for turns in memory.recall(2)}


def hard(*numbers):
    return [episode(number, right=right) for number in numbers for right in (False, True)]


def test_new_and_forgotten_episodes_are_recalled_first_and_all_get_their_turn():
    memory = Memory(seed=0)
    assert recalled(memory, *hard(*range(6))) == set(range(6))
    assert recalled(memory, *hard(6), episode(3, right=False), episode(4)) == {6, 3}
    assert set().union(*(recalled(memory) for _ in range(16))) == set(range(7))


def test_a_task_that_the_policy_always_solves_is_imitated_less_often():
    memory = Memory(seed=0)
    found = replace(episode(1), explores=True)
    assert recalled(memory, *hard(0), episode(1, right=False), found, episode(2), episode(3)) == {0, 1}
    counts = Counter(number for _ in range(40) for number in recalled(memory))
    assert min(counts[0], counts[1]) > 2 * max(counts[2], counts[3]) > 0


def test_the_memory_survives_being_stored_and_has_a_limit(monkeypatch):
    monkeypatch.setattr("claw.learn.memory.MAX_TASKS", 2)
    memory, loaded = remembering([episode(0)], [episode(1, right=False), episode(2, (5,), (6,))]), Memory(seed=0)
    loaded.load_state_dict(unpack(pack(memory.state_dict())))
    assert list(memory.records) == [("", 1), ("", 2)]
    assert vars(loaded) == vars(memory)


def test_new_tasks_come_first_then_the_easiest_unsolved_and_the_most_doubtful_solved():
    unsolved = [episode(number, right=False, outcome=0.5 * (number == 4)) for number in range(5)]
    solved = [episode(5, logprob=-1), episode(6, logprob=-5), episode(7, logprob=-9)]
    search = Search(remembering([*unsolved, *solved], [unsolved[0], solved[2]]), CONFIG)

    def chosen(*upcoming):
        new, again = search.choose(list(map(task, upcoming)))
        return [one.seed for one in new], [seed for _, seed in again]

    assert chosen(9, 10, 11, 12) == ([9, 10, 11, 12], [4, 1])
    assert chosen(9, 9, 0, 1, 2, 3, 4) == ([9], [4, 1, 2, 3, 0, 6])
    assert chosen(*range(9, 29))[1] == [4, 1, 2, 3]  # task 0 has had its search


def test_only_a_task_that_comes_again_gets_a_search_with_more_heat_and_other_examples():
    def plan(failures, number=0, room=1000, config=CONFIG):
        memory = remembering(list(map(episode, range(1, 12))), *[[episode(0, right=False)]] * failures)
        return Search(memory, config).attempts(task(number), room)

    def shapes(attempts):
        return [(one.size, round(one.temperature, 2), len(one.examples), one.is_faded) for one in attempts]

    own = 2, 0.8, 0, False
    assert shapes(plan(0)) == [own]
    assert shapes(plan(0, config=replace(CONFIG, method=replace(METHOD, rl_weight=1)))) == [(8, 0.8, 0, False)]
    assert shapes(plan(3, number=1)) == [own, (4, 0.8, 0, True), (4, 0.8, 4, True)]
    assert shapes(plan(1)) == [own, (4, 0.9, 0, True), (4, 0.9, 4, True)]
    assert shapes(plan(9, room=8)) == [own, (8, 1.3, 0, True)]
    assert not any(one.is_faded for one in plan(1, config=replace(CONFIG, model=ModelConfig(tuning=Tuning.full))))
    assert len({str(plan(failures)[-1].examples) for failures in range(2, 8)}) > 3
    assert task(1).content not in [message["content"] for message in plan(0, number=1)[-1].examples]


def test_examples_are_alike_and_complement_each_other():
    texts = ["how long is the nile", "the capital of ohio", "the capital of utah", "which is the largest state", "首都"]
    others, rng = dict(zip(texts, texts, strict=True)), random.Random(0)
    assert most_alike("The capital of the largest state", others, 2, 0, rng) == [texts[3], texts[1]]
    assert most_alike("日本の首都はどこ", others, 1, 0, rng) == ["首都"]


@pytest.mark.parametrize("rl_weight", [0, 0.7])
def test_the_gradient_is_cross_entropy_on_the_kept_plus_the_policy_gradient(model_path, tmp_path, rl_weight):
    network, train = tiny.network_of(model_path), TrainConfig()
    method = replace(METHOD, rl_weight=rl_weight, imitation_weight=0.5)
    stock = tiny.stock_copy(network, model_path, tmp_path)
    right, wrong, helped = episode(0, (5, 6)), episode(0, (7, 8, 9), right=False), episode(1, (9,))
    helped.explores, helped.turns[0].skipped = True, "exploring"

    def logprobs(one, temperature):
        turn = one.turns[0]
        return tiny.stock_sampled(stock, turn.prompt, replace(turn.completion, temperature=temperature))

    for one in (right, wrong):
        one.turns[0].completion = replace(one.turns[0].completion, logprobs=tuple(logprobs(one, 0.8).tolist()))
    imitation = (logprobs(right, 1).sum() + logprobs(helped, 1).sum()) / 3
    reinforcement = (0.5 * logprobs(right, 0.8).sum() - 0.5 * logprobs(wrong, 0.8).sum()) / 5
    (-0.5 * imitation - rl_weight * reinforcement).backward()

    template = load_template(ModelConfig(model_path))
    learner = Learner(LocalTrainer(network, method, train), template, method, train, memory=Memory(seed=0))
    learner.backward(learner.prepare([Group([right, wrong]), Group([helped])], 0))
    tiny.assert_same_gradient(tiny.take_gradient(network.model), tiny.take_gradient(stock))
