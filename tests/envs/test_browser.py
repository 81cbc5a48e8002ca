"""MiniWoB++ in a real Chromium. Most tests share one browser."""

import io
import re
import subprocess
import sys
from contextlib import ExitStack, closing

import psutil
import pytest
from flask import Flask
from PIL import Image
from playwright.sync_api import sync_playwright

from claw.config.compose import compose
from claw.envs.base import SCREEN
from claw.envs.browser import Browser
from claw.envs.browser.actions import Action, read_action
from claw.envs.browser.chromium import FLAGS, find_chromium
from claw.envs.browser.env import KINDS, BrowserView
from claw.errors import ClawError
from claw.results.report.write import write_report
from claw.sources.tasks import Tasks
from processes import assert_gone, command_of

TARGETS = {"button OK": 0, "button OK 2": 1, "textbox": 2, "textbox From: city": 3}


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("click button OK 2", Action(element=1)),
        ("It says OK.\n click button OK \n", Action(element=0)),
        ("type textbox: a: b", Action(element=2, text="a: b")),
        ("type textbox From: city: Oslo", Action(element=3, text="Oslo")),
        ("click 12, 209", Action(position=(12, 209))),
        ("type 0 0: ", Action(position=(0, 0), text="")),
        ("type: hello", Action(text="hello")),
        ("key Enter", Action(key="Enter")),
        *((reply, None) for reply in ("", "click", "click button No", "click 160 5", "key F12", "type textbox")),
    ],
)
def test_a_reply_is_read_as_one_action_or_none(reply, action):
    assert read_action(reply, TARGETS) == action


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"executable": "no-such-browser"}, "apt install chromium"), ({"kinds": ["login"]}, "Did you mean login-user")],
)
def test_what_is_missing_is_named_with_its_remedy(options, remedy):
    with pytest.raises(ClawError, match=remedy):
        Browser(**options)


@pytest.fixture(scope="module")
def browser():
    with ExitStack() as stack:
        yield lambda *kinds, **options: stack.enter_context(closing(Browser(list(kinds), **options)))


def solution(kind, text):
    """The right actions, read from the first observation alone."""
    instruction, _, *lines = text.splitlines()
    quoted = re.findall(r'"(.+?)"', instruction)
    submit = f"click {lines[-1]}"
    if kind in ("click-button", "click-link", "click-dialog-2"):
        return [f"click {'link' if 'link' in kind else 'button'} {'Close' if quoted == ['x'] else quoted[0]}"]
    if kind == "click-widget":
        wanted = "textbox" if quoted == ["text"] else quoted[0]
        return ["click " + next(line for line in lines if line.startswith(wanted)).split(":")[0]]
    if kind in ("click-option", "choose-list", "click-checkboxes"):
        names = re.match(r"Select (.+?)( from the list)? and click", instruction)[1].split(", ")
        return [*(f"click {lines[0].split()[0]} {name}" for name in names if name != "nothing"), submit]
    if kind == "multi-orderings":
        values = re.match(r"Search for (.+) movies directed by (.+) from year (.+)\.", instruction).groups()
        fields = "textbox Genre", "textbox Director", "textbox Year"
    else:
        fields = [line.split(":")[0] for line in lines[:-1]]
        values = quoted * 2
    return [*(f"type {field}: {value}" for field, value in zip(fields, values, strict=False)), submit]


@pytest.mark.slow
def test_each_kind_can_be_solved_with_the_offered_actions_and_its_seed_repeats_it(browser):
    assert compose(["experiment=miniwob"]).env.options["kinds"] == list(KINDS)
    env, starts = browser(*KINDS, screenshots=False), []
    for seed, kind in enumerate(KINDS):
        seen = env.reset(seed)
        starts.append(seen)
        for action in solution(kind, seen.text):
            assert action in seen.choices, seen.text
            step = env.step(action)
            seen = step.observation
        assert (step.done, step.success, step.reward) == (True, True, 1), kind
        assert step.info["turn_metrics"] == {f"{kind}_reward": 1}
    assert [env.reset(seed) for seed in range(len(KINDS))] == starts


@pytest.mark.slow
def test_a_partly_right_page_is_no_success(browser):
    env = browser("click-checkboxes")
    seen = next(seen for seen in map(env.reset, range(50)) if seen.text.count("checkbox") > 2 and ", " in seen.text)
    for action in solution("click-checkboxes", seen.text)[1:]:
        step = env.step(action)
    assert (step.done, step.success, step.reward) == (True, False, 0)


@pytest.mark.slow
def test_the_pages_time_passes_only_with_actions_and_never_runs_out(browser):
    env = browser("use-autocomplete", choices=False, screenshots=False)
    beginning = re.search(r'"(.+?)"', env.reset(1).text)[1]
    before = env._tab._call(env._tab._page.evaluate, "frames[0].Date.now()")
    for _ in range(20):  # 12 s of the page's time
        assert not env.step("nonsense").done
    assert env._tab._call(env._tab._page.evaluate, "frames[0].Date.now()") == before + 12_000
    assert f"link {beginning}" in env.step(f"type textbox Tags: {beginning}").observation.text  # after a delay
    assert f"Tags: {beginning}\n" not in env.step("key ArrowDown").observation.text


@pytest.mark.slow
def test_an_action_that_changed_nothing_is_not_offered_until_the_page_changes(browser):
    env = browser("click-tab-2", screenshots=False)
    env.reset(1)
    assert "click link Tab #1" not in env.step("click link Tab #1").observation.choices
    seen = env.step("click link Tab #2").observation
    assert "link Tab #2 (open)" in seen.text and "click link Tab #1" in seen.choices


@pytest.mark.slow
def test_a_screenshot_is_played_by_position_and_shows_no_elements(browser):
    by_element, by_position = browser("enter-text"), browser("enter-text", view=BrowserView.picture)
    listed, seen = by_element.reset(3), by_position.reset(3)
    assert (seen.key, "textbox" in seen.text) == (listed.key, False)
    assert Image.open(io.BytesIO(seen.images["<image>"][0])).size == (160, 210)
    typing, submit = solution("enter-text", listed.text)
    field, button = (by_element.step(action).info[SCREEN]["click"] for action in (typing, submit))
    field, button = (f"click {int(x * 16) * 10 + 5} {int(y * 21) * 10 + 5}" for x, y in (field, button))
    for action in (field, typing.replace(" textbox", ""), button):
        assert action in seen.choices
        step = by_position.step(action)
        seen = step.observation
    assert step.success


@pytest.mark.slow
def test_an_option_is_chosen_from_a_screenshot_by_typing_its_name(browser):
    env = browser("choose-list", view=BrowserView.picture)
    seen = env.reset(1)
    for action in ("click 45 65", f"type: {seen.text.split()[1]}", "key Enter", "click 45 95"):
        assert action in seen.choices
        step = env.step(action)
        seen = step.observation
    assert step.success


@pytest.mark.slow
def test_a_page_reaches_no_server(browser, serving):
    app, asked = Flask(__name__), []
    app.get("/")(lambda: asked.append(1) or "")
    env = browser("click-button")
    env.reset(0)
    fetching = "url => fetch(url, {mode: 'no-cors'}).then(() => 'reached', () => 'refused')"
    assert (env._tab._call(env._tab._page.evaluate, fetching, serving(app)), asked) == ("refused", [])


def browsers_of(process):
    commands = {child: " ".join(command_of(child)) for child in process.children(recursive=True)}
    return [child for child, command in commands.items() if "debugging-pipe" in command and "--type" not in command]


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["browser", "driver"])
def test_tabs_share_one_browser_which_is_replaced_if_it_dies(browser, victim):
    first, second = browser("click-button"), browser("click-button")
    start = first.reset(0)
    assert second.reset(0) == start
    (process,) = browsers_of(psutil.Process())
    helpers = process.children(recursive=True)
    (process if victim == "browser" else process.parent()).kill()
    assert_gone([process, *helpers])
    with pytest.raises(Exception, match="closed"):
        first.step(start.choices[0])
    assert browser("click-button").reset(0) == start


@pytest.mark.slow
def test_no_browser_outlives_a_process_that_is_killed():
    program = "from claw.envs.browser import Browser; env = Browser(); env.reset(0); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert_gone(children)


@pytest.mark.slow
def test_a_runs_report_marks_each_click_on_its_screenshot(train, monkeypatch):
    draw = Tasks._draw  # the survey would start hundreds of pages
    monkeypatch.setattr(Tasks, "_draw", lambda tasks, stream, batch, **more: draw(tasks, stream, 4, **more))
    monkeypatch.setattr("claw.sources.tasks.SURVEYED", 1)
    page = "env=browser", "env.kinds=[enter-text-dynamic]", "env.url=null", "env.parallel=2", "env.max_turns=3"
    few = "steps=1", "eval.episodes=2", "eval.held_out_share=0.4", "train.tasks_per_step=2"
    run_dir = train("method=expert_iteration", *page, *few)
    write_report([run_dir])
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=find_chromium(None), args=FLAGS).new_page()
        tab.goto((run_dir / "report.html").as_uri())
        tab.select_option("#kind", "train")
        tab.select_option("#outcome", index=0)
        tab.click("summary")
        frame = tab.locator(".replay figure").first
        picture, ring = frame.locator("img").bounding_box(), frame.locator(".click").bounding_box()
        reply, task = frame.inner_text().removeprefix("1. "), tab.locator("summary .title").first.inner_text()
    with closing(Browser(["enter-text-dynamic"])) as env:
        env.reset(int(task.split()[-1]))
        across, down = env.step(reply).info[SCREEN]["click"]
    centre = [ring[at] + ring[size] / 2 - picture[at] for at, size in (("x", "width"), ("y", "height"))]
    assert centre == pytest.approx([160 * across, 210 * down], abs=1)
