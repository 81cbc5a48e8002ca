"""The chat's page in Chromium, as wide as a laptop and as a phone."""

import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from chatting import SCRIPTED, WITH_WISHES, ScriptedEngine, eventually, user
from claw.learn.learner import Learner
from claw.sources.chat import welcome

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script> [a](javascript:alert(3)) ![b](x.png)"
MARKDOWN = f"**Tea** 🍵👩‍👩‍👧\n\n1. Boil\n   - `water`\n2. Wait\n\n```\n<b>\n```\nhttps://example.org/{'long' * 30}"
QUIET = "sampling.max_tokens=400", "env.gate.prompts=[]", "env.rehearsal.max_steps=0"


@pytest.fixture
def claw(chat):
    return chat(SCRIPTED, *WITH_WISHES, *QUIET, "train.tasks_per_step=2")


@pytest.fixture(params=[1280, 390])
def page(claw, request):
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, troubles = browser.new_page(viewport={"width": request.param, "height": 800}), []
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("request", lambda sent: sent.url.startswith(claw.url) or troubles.append(sent.url))
        page.on("dialog", lambda dialog: (dialog.type == "confirm" or troubles.append(dialog.message), dialog.accept()))
        page.goto(welcome.address(claw.url, claw.key))
        assert page.url == f"{claw.url}/"
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= request.param
    assert troubles == []


def press(where, name):
    where.get_by_role("button", name=name, exact=True).first.click()


def say(page, text, reply):
    ScriptedEngine.script.append(reply)
    count = page.locator("#messages .bar button").count()
    page.get_by_label("Message").fill(text)
    press(page, "Send")
    if not callable(reply):
        expect(page.locator("#messages .bar button")).to_have_count(count + 2)


def test_a_conversation_is_rendered_safely_survives_a_reload_and_teaches(claw, page):
    say(page, "Two\nlines", MARKDOWN)
    say(page, "Summarize this conversation", HOSTILE)
    say(page, "length: Be brief.", "Yes.")
    page.reload()
    messages = page.locator("#messages")
    expect(messages.locator(".user")).to_have_text(["Two\nlines", "Summarize this conversation", "length: Be brief."])
    expect(messages.locator(".text").nth(1)).to_have_text(HOSTILE)
    expect(messages.locator("strong, ol ul code, pre")).to_have_text(["Tea", "water", "<b>"])
    expect(messages).to_contain_text("🍵👩‍👩‍👧")
    assert (messages.locator("a").count(), messages.evaluate("box => box.scrollWidth - box.clientWidth")) == (1, 0)
    assert len({turn["session_id"] for turn in claw.turns()}) == 1

    expect(page.locator("#lessons li")).to_contain_text(["Be brief."])
    page.get_by_label("New lesson").fill(HOSTILE)
    press(page, "Add")
    expect(page.locator("#lessons li")).to_contain_text(["Be brief.", HOSTILE])
    press(page, "Forget")
    expect(page.locator("#lessons li")).to_contain_text([HOSTILE])

    page.get_by_label("Message").fill("z" * 3000)
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("maximum context length")
    expect(page.get_by_label("Message")).to_have_value("z" * 3000)


def test_thumbs_train_and_the_controls_work(claw, page, monkeypatch):
    go_on, update = threading.Event(), Learner.update
    monkeypatch.setattr(Learner, "update", lambda *given: (go_on.wait(60), update(*given))[1])
    press(page, "Pause training")
    for number in range(3):
        say(page, f"question {number}", f"reply {number}")
    for exchange in page.locator("#messages article").all():
        press(exchange, "Good")
        expect(exchange.get_by_label("Good")).to_have_attribute("aria-pressed", "true")
    expect(page.locator("#batch")).to_contain_text("2 of 2 turns for the next update, and 1 more")
    press(page, "Resume training")
    expect(page.get_by_role("status")).to_contain_text("Learning")
    go_on.set()
    expect(page.locator("#summary")).to_contain_text("version 1")
    expect(page.get_by_role("status")).to_be_hidden()

    ScriptedEngine.script += ["one", "one"]
    page.get_by_label("Prompt").fill("anything")
    press(page, "Compare")
    expect(page.locator("#pair p")).to_have_text(["one", "one"])
    expect(page.locator("#skipped")).to_contain_text("2 skipped")
    expect(page.locator("#turns li")).to_have_count(3)
    press(page, "Roll back")
    expect(page.locator("#summary")).to_contain_text("version 0")

    bad = page.locator("#turns li").first.get_by_label("Bad")
    bad.hover()
    claw.say([user("from another client")], "new")
    expect(page.locator("#counts")).to_contain_text("6 received")
    page.mouse.down()
    page.mouse.up()
    assert eventually(lambda: [turn["reply"] for turn in claw.turns() if turn["verdict"] == -1]) == ["reply 2"]

    page.context.set_offline(True)
    press(page, "Pause training")
    expect(page.get_by_role("alert")).to_have_text("The server does not answer.")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_hidden()


@pytest.mark.parametrize("when", ["idle", "streaming", "elsewhere"])
def test_deleting_the_open_conversation_starts_afresh(claw, page, when):
    writing, go_on = threading.Event(), threading.Event()
    say(page, "my-secret", "Noted.")
    if when == "streaming":
        say(page, "my-secret again", lambda: (writing.set(), go_on.wait(60), "Late.")[2])
        eventually(lambda: page.wait_for_timeout(20) or writing.is_set())
    if when == "elsewhere":
        claw.delete(claw.turns()[0]["session_id"])
    else:
        press(page, "Delete this chat")
    expect(page.locator("#messages")).to_be_empty()
    eventually(lambda: page.wait_for_timeout(20) or not claw.turns())
    go_on.set()
    say(page, "afresh", "Hello.")
    assert ([turn["request"] for turn in claw.turns()], claw.holds("my-secret")) == (["afresh"], False)
