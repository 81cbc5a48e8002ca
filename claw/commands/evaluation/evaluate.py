"""Plays the evaluation tasks with each subject, shows the scores, and saves every reply."""

import os
import time
from collections import Counter
from contextlib import ExitStack
from operator import eq
from pathlib import Path
from typing import Any

import yaml

from claw.commands.evaluation import scores
from claw.commands.evaluation.search import best_of, check_search, search_table, search_with_beam
from claw.commands.evaluation.subjects import Subject, find_subjects, open_subject
from claw.config.addresses import shown_url
from claw.config.commands import EvaluationConfig
from claw.config.compose import to_plain
from claw.config.sources import ChatConfig
from claw.errors import ClawError
from claw.model.loading.paths import hub_revisions
from claw.records import Episode, Group, episodes_of, turns_of
from claw.results.console import say
from claw.results.files import append_rows, fresh_folder, unused_path, write_text
from claw.results.labels import Labels
from claw.results.metrics import episode_rows, mean_measures, measures_success
from claw.results.ownership import refuse_foreign
from claw.results.picture_folder import PictureFolder
from claw.results.report.statistics import mean
from claw.results.tracker import versions
from claw.sources.source import Source

UNPAIRED = "The two have different tasks, so they cannot be paired. Give both the same, as with env.test_tasks."


def evaluate(paths: list[Path], settings: EvaluationConfig, arguments: list[str]) -> None:
    subjects, ks = find_subjects(paths, settings, arguments), _read_ks(settings.k)
    searches = check_search(settings, subjects)
    for subject in subjects:
        _set_tries(subject, ks)
    _refuse_unpaired(subjects)
    if searches and subjects[0].folder:
        refuse_foreign(subjects[0].folder.path, ["search.csv"])
    target = _target_folder(settings.to, subjects[0])
    tasks: list = []
    results, replies = [], []
    for number, subject in enumerate(subjects, 1):
        with ExitStack() as stack:
            source = open_subject(subject, stack)
            split = source.digests().get("split")
            source.leave_out({name for one in subjects for name in one.trained_on(split)})
            if subject.folder and subject.has_own_tasks and subject.folder.summary().get("split", split) != split:
                say("The tasks have changed since the run began, so this score is on other ones than the run's own.")
            tasks.append([task.identity for task in source.tasks.evaluation] if source.tasks else None)
            if tasks[-1] != tasks[0]:
                raise ClawError(UNPAIRED)
            folder = target / str(number) if len(subjects) > 1 else target
            name = f"{subject.name} of {subject.folder.path}" if subject.folder and len(paths) > 1 else subject.name
            groups = _play(subject, source, folder)
            results.append((name, scores.task_scores(groups, ks)))
            replies.append([[turn.reply.strip() for turn in episode.turns] for episode in episodes_of(groups)])
            if searches:
                _search(subject, source, groups, settings, folder)
            else:
                _show(groups, results[-1][1], name, subject.tasks_name, folder)
    if len(results) == 2:
        (first, before), (second, after) = results
        difference = scores.difference_table(before, after, f"{second} minus {first}")
        difference.show()
        difference.save(target / "difference.csv")
        say(f"The replies are the same in {sum(map(eq, *replies))} of {len(replies[0])} episodes.")
    say(f"Every reply is saved in {target}")


def _read_ks(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",") if word.strip()]
    if not all(word.isdecimal() and int(word) for word in words):
        raise ClawError(f"Bad value for k: {text}. Give whole numbers from 1 up, such as k=1,8.")
    return list(map(int, words))


def _set_tries(subject: Subject, ks: list[int]) -> None:
    """pass@k needs k tries or more, and they must be sampled."""
    config, most = subject.config.eval, max(ks, default=1)
    if ks and isinstance(subject.config.env, ChatConfig):
        raise ClawError("A scripted user asks each question once, so it has no pass@k. Leave out k.")
    if config.episodes_per_task < most and "eval.episodes_per_task" in subject.changed:
        raise ClawError(f"pass@{most} needs at least that many tries. Raise eval.episodes_per_task.")
    config.episodes_per_task = max(config.episodes_per_task, most)
    if config.episodes_per_task == 1 or config.temperature:
        return
    if not ks:
        say("Warning: greedy tries are all alike. Set eval.temperature above 0.", "yellow")
    elif "eval.temperature" in subject.changed:
        raise ClawError("Greedy tries are all alike, so they have no pass@k. Set eval.temperature above 0.")
    else:
        config.temperature = subject.config.sampling.temperature or 1.0


def _refuse_unpaired(subjects: list[Subject]) -> None:
    if len({subject.config.eval.episodes_per_task for subject in subjects}) > 1:
        raise ClawError("The two runs try each task a different number of times. Set eval.episodes_per_task.")
    digests = {one.folder.summary().get("split") for one in subjects if one.folder and one.has_own_tasks}
    if len(digests) > 1 or len({subject.config.env.name for subject in subjects}) > 1:
        raise ClawError(UNPAIRED)


def _target_folder(given: Path | None, subject: Subject) -> Path:
    dated = _folder_of(subject, otherwise=Path("runs")) / time.strftime("evaluations/%Y-%m-%d_%H-%M-%S")
    return fresh_folder(given) if given else unused_path(dated)


def _folder_of(subject: Subject, otherwise: Path) -> Path:
    """Its run's folder, if it has one that can be written to."""
    run = subject.folder
    return run.path if run and os.access(run.path, os.W_OK) else otherwise


def _play(subject: Subject, source: Source, folder: Path) -> list[Group]:
    groups, run = source.evaluate(subject.step or 0), subject.folder
    _save(groups, subject, source, folder)
    facts = {"run": run and str(run.path), "step": subject.step, "revisions": hub_revisions(subject.config.model.path)}
    if subject.url:
        facts |= {"url": shown_url(subject.url), "model": subject.served_model, "revisions": {}}
    record = facts | {"versions": versions(), "config": to_plain(subject.config)}
    write_text(folder / "settings.yaml", yaml.safe_dump(record, sort_keys=False, allow_unicode=True))
    return groups


def _save(groups: list[Group], subject: Subject, source: Source, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    PictureFolder(folder).save(turns_of(groups))
    append_rows(folder / "episodes.jsonl", episode_rows(groups, subject.step or 0, "eval", source.components.template))


def _search(subject: Subject, source: Any, once: list[Group], settings: EvaluationConfig, folder: Path) -> None:
    if not measures_success(list(episodes_of(once))):
        raise ClawError("A search is judged by its success, which nothing measures here. Give the tasks' answers.")
    beam = search_with_beam(source, settings, subject.step or 0) if settings.beam else None
    tried = best_of(source, settings.best_of, subject.step or 0, beam)
    _save(tried, subject, source, folder / f"best-of-{len(tried[0].episodes)}")
    if beam:
        _save([Group([episode]) for episode in beam.best], subject, source, folder / "beam")
    _show_failures([*episodes_of(once + tried), *(beam.best if beam else ())])
    table = search_table(once, tried, beam, f"{subject.name}, on {len(once)} {subject.tasks_name}")
    table.show()
    table.save(_folder_of(subject, otherwise=folder) / "search.csv")


def _show(groups: list[Group], by_task: scores.TaskScores, name: str, tasks: str, folder: Path) -> None:
    episodes, success = list(episodes_of(groups)), next(iter(by_task.values()), [])
    tries = len(groups[0].episodes)
    if tries > 1:
        counted = f"{tries} tries at each of {len(groups)} {tasks}"
    else:
        counted = f"{sum(success):.0f} of {len(groups)} {tasks}; 95% Wilson interval"
    if success:
        say(f"{name}: success {scores.estimate(success)} ({counted})")
    else:
        outcomes = [episode.outcome for episode in episodes if episode.outcome is not None]
        say(f"{name}: success is not measured." + (f" The outcome is {mean(outcomes)}." if outcomes else ""))
    _show_failures(episodes)
    for measure in mean_measures(episodes):
        say(f"{measure}: {mean([episode.measures[measure] for episode in episodes if measure in episode.measures])}")
    table = scores.scores_table(by_task, name)
    table.save(folder / "scores.csv")
    if len(by_task) > 1:
        table.show()
    labels = Labels.of(episodes)
    if labels:
        say(f"{name}: {labels}")
    for file, table in labels.tables().items():
        table.show()
        table.save(folder / f"{file}.csv")
    endings = ((turn.reply.removeprefix(turn.prefill), turn.choices) for turn in turns_of(groups) if turn.choices)
    astray = sum(ending.strip() not in map(str.strip, choices) for ending, choices in endings)
    if astray:
        remedy = "A model that was not trained on them needs show_choices=true."
        say(f"{astray} replies are none of their choices, to which a server cannot be held. {remedy}")


def _show_failures(episodes: list[Episode]) -> None:
    for cause, count in Counter(episode.failure.cause for episode in episodes if episode.failure).items():
        say(f"{count} of {len(episodes)} episodes failed with {cause}.")
