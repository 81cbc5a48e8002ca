"""The chat's page in Chromium, as wide as a laptop and as a phone. The tests share one browser and one chat."""

import shutil
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from chatting import SCRIPTED, WITH_WISHES, Running, ScriptedEngine, assistant, chat_arguments, eventually, user
from claw.chat import welcome
from claw.chat.lessons.book import MAX_LESSONS
from claw.trainers.learner import Learner

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script> [a](javascript:alert(3))"
SUMS = "x**2 + y**2 and 2*3*4 in setup.py\n\n|x| = 3"
MARKDOWN = (
    f"**Tea** 🍵👩‍👩‍👧\n\n1. Boil\n   - `water`\n2. Wait\n\n```\n<b>\n```\nhttps://example.org/{'long' * 30}"
    "\n\n| a | b |\n|--|-:|\n| 1 | 2 |\n\n![b](x.png)"
)
QUIET = "sampling.max_tokens=400", "env.gate.prompts=[]", "env.rehearsal.max_steps=0", "train.tasks_per_step=2"
OFFLINE = "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@pytest.fixture(scope="module")
def server(model_path, tmp_path_factory):
    arguments = *chat_arguments(model_path, tmp_path_factory.mktemp("run")), SCRIPTED, *WITH_WISHES, *QUIET
    held = SimpleNamespace(claw=Running(arguments), arguments=arguments)
    yield held
    held.claw.close()


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def claw(server):
    server.claw.http.post("/pause")
    server.claw.empty()
    return server.claw


@pytest.fixture(params=[1280, 390])
def page(claw, browser, request):
    with closing(browser.new_context(viewport={"width": request.param, "height": 800})) as context:
        troubles = []
        context.on("weberror", lambda error: troubles.append(error.error))
        context.on("request", lambda sent: sent.url.startswith(claw.url) or troubles.append(sent.url))
        page = context.new_page()
        page.on("dialog", lambda dialog: dialog.type == "confirm" or troubles.append(dialog.message))
        page.goto(welcome.address(claw.url, claw.key))
        assert page.url == f"{claw.url}/"
        yield page
        assert page.locator("main").evaluate("main => main.scrollWidth - main.clientWidth") == 0
    assert troubles == []


def press(where, name):
    where.get_by_role("button", name=name, exact=True).first.click()


def confirm(page, name, agree=True):
    page.once("dialog", lambda dialog: dialog.accept() if agree else dialog.dismiss())
    press(page, name)


def say(page, text, reply):
    ScriptedEngine.script.append(reply)
    rated = page.locator("#messages").get_by_label("Good")
    count = rated.count()
    page.get_by_label("Message").fill(text)
    press(page, "Send")
    if not callable(reply):
        expect(rated).to_have_count(count + 1)


def begin_reply(page, text):
    """Returns the event that lets the reply go on."""
    writing, go_on = threading.Event(), threading.Event()
    say(page, text, lambda: (writing.set(), go_on.wait(60), "Late.")[2])
    wait(page, writing.is_set)
    return go_on


def wait(page, check):
    return eventually(lambda: page.wait_for_timeout(20) or check(), timeout_s=30)


def conversations(page):
    if not page.locator("#history").evaluate("details => details.open"):
        page.get_by_text("Conversations", exact=True).click()
    return page.get_by_role("navigation").get_by_role("link")


def asked(page):
    return page.locator("#messages .user")


def test_replies_are_rendered_safely_and_arithmetic_stays_as_it_is(claw, page):
    for text, reply in (("Two\nlines", MARKDOWN), ("Summarize this conversation", HOSTILE), ("Sums", SUMS)):
        say(page, text, reply)
    page.reload()
    messages = page.locator("#messages")
    expect(asked(page)).to_have_text(["Two\nlines", "Summarize this conversation", "Sums"])
    expect(messages.locator(".text").nth(1)).to_have_text(HOSTILE)
    expect(messages.locator(".text").nth(2)).to_have_text(SUMS)
    expect(messages.locator("strong, em, ol ul code, pre, td, img")).to_have_text(["Tea", "water", "<b>", "1", "2"])
    expect(messages).to_contain_text("🍵👩‍👩‍👧")
    assert (messages.locator("a").count(), messages.evaluate("box => box.scrollWidth - box.clientWidth")) == (1, 0)
    assert len({turn["session_id"] for turn in claw.turns()}) == 1


def test_two_tabs_are_independent_and_go_on_after_a_restart(server, claw, page):
    other = page.context.new_page()
    other.goto(claw.url)
    say(page, "In the first", "One.")
    say(other, "In the second", "Two.")
    claw.close()
    confirm(page, "Delete this chat")
    expect(page.get_by_role("alert")).to_have_text("The server does not answer.")
    expect(asked(page)).to_have_text(["In the first"])
    server.claw = claw = Running([*server.arguments, f"env.port={claw.url.rpartition(':')[2]}"])
    expect(page.get_by_role("alert")).to_be_hidden()
    say(page, "thanks", "Welcome.")
    other.reload()
    expect(asked(other)).to_have_text(["In the second"])
    assert [turn["next_state"] for turn in claw.turns()] == ["thanks", None, None]

    conversations(other).filter(has_text="In the first").click()
    expect(asked(other)).to_have_text(["In the first", "thanks"])
    assert other.url == page.url
    confirm(page, "Delete this chat")
    for tab in (page, other):
        expect(tab.locator("#messages")).to_be_empty()
    other.go_back()
    expect(asked(other)).to_have_text(["In the second"])


def test_any_clients_old_conversation_is_opened_and_continued(claw, page):
    named = {"extra_body": {"session_id": "/home/me & you#1"}}
    claw.say([user("Yesterday")], "Indeed.", **named)
    for number in range(30):
        claw.create([user(f"Today {number}")], "a", max_tokens=1)
    expect(conversations(page)).to_have_count(30)
    press(page, "Show older")
    conversations(page).filter(has_text="Yesterday").click()
    expect(asked(page)).to_have_text(["Yesterday"])
    say(page, "thanks", "Welcome.")
    (last,) = claw.store.claim([claw.store.query("SELECT max(id) FROM turns")[0][0]], step=None)
    assert last.episodes[0].turns[0].messages == [user("Yesterday"), assistant("Indeed."), user("thanks")]
    assert claw.turns()[0]["next_state"] == "thanks"
    page.goto(f"{claw.url}/#chat=unknown")
    expect(page.get_by_role("alert")).to_contain_text("not stored")


def test_a_new_lesson_is_shown_with_undo_and_can_be_edited_brought_back_and_forgotten(claw, page):
    cards, notices = page.locator("#lessons li > div:first-child"), page.locator("#messages .notice")
    page.get_by_label("New lesson").fill("Go into detail.")
    press(page, "Add")
    expect(cards).to_have_text(["Go into detail."])
    say(page, "Hello", "Hi.")
    say(page, "length: Be brief.", "Yes.")
    expect(page.locator("#messages article").last).to_contain_text(
        "New lesson: Be brief. It replaces “Go into detail.”"
    )
    press(notices, "Undo")
    expect(notices).to_have_count(0)
    expect(cards).to_have_text(["Go into detail."])

    press(page, "Edit")
    page.get_by_label("Lesson", exact=True).fill(HOSTILE)
    press(page, "Save")
    expect(cards).to_have_text([HOSTILE, "Go into detail."])
    press(page, "Bring back")
    expect(cards).to_have_text(["Go into detail.", HOSTILE])
    claw.http.put(f"/lessons/{claw.lessons()[1]['id']}", json={"text": "No meat."})
    expect(cards).to_have_text(["Go into detail.", "No meat.", HOSTILE])

    # The second click of a double click comes once the next row has moved under the mouse.
    page.evaluate("""new MutationObserver(() => {
        const { x, y } = document.querySelector("#lessons [title=Forget]").getBoundingClientRect();
        queueMicrotask(() => document.elementFromPoint(x + 5, y + 5).click());
    }).observe(document.getElementById("lessons"), { childList: true })""")
    press(page, "Forget")
    expect(cards).to_have_text(["No meat.", HOSTILE])
    say(page, "More", "Less.")
    assert [lesson["text"] for lesson in claw.lessons()] == ["No meat."]


def test_a_seventeenth_lesson_is_said_to_be_set_aside(claw, page):
    for number in range(MAX_LESSONS):
        claw.http.post("/lessons", json={"text": str(number)})
    say(page, "Hello", "Hi.")
    say(page, "tone: Be kind.", "Yes.")
    expect(page.locator("#messages .notice")).to_contain_text("the list of lessons is full: Be kind.")


def test_an_error_covers_nothing_and_can_be_closed(page):
    page.get_by_label("Message").fill("z" * 3000)
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("maximum context length")
    expect(page.get_by_label("Message")).to_have_value("z" * 3000)
    error, rest = page.locator("#problem").bounding_box(), page.locator("main").bounding_box()
    assert error["y"] + error["height"] <= rest["y"]
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    press(page, "Close")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_reply_that_was_cut_off_is_marked_and_can_be_retried(claw, page):
    messages = page.locator("#messages")
    say(page, "Go on and on", "z" * 450)
    page.reload()
    expect(messages).to_contain_text("Cut off at the length limit.")
    ScriptedEngine.script.append("z" * 450)
    press(page, "Retry")
    expect(messages.locator(".text")).to_have_text(["z" * 450])
    expect(messages.get_by_label("Good")).to_have_count(1)
    expect(messages).not_to_contain_text("Cut off")

    press(page, "New chat")
    go_on = begin_reply(page, "Never mind")
    press(page, "Stop")
    expect(messages).to_contain_text("Cut off before its end.")
    go_on.set()
    expect(messages.get_by_label("Good")).to_have_count(1)
    ScriptedEngine.script.append("Whole.")
    press(page, "Retry")
    expect(messages.locator(".text")).to_have_text(["Whole."])
    wait(page, lambda: claw.turns()[-1]["reply"] == "Whole.")


def test_a_reply_goes_on_while_another_conversation_is_open(claw, page):
    go_on = begin_reply(page, "Slowly")
    press(page, "New chat")
    say(page, "Quickly", "Done.")
    go_on.set()
    conversations(page).filter(has_text="Slowly").click()
    expect(page.locator("#messages .text")).to_have_text(["Late."])


def test_compare_says_who_has_the_lessons_and_is_no_conversation(claw, page):
    claw.http.post("/lessons", json={"text": "No meat."})
    ScriptedEngine.script += ["one", "one"]
    page.get_by_label("Prompt").fill("my-secret")
    press(page, "Compare")
    expect(page.locator("#pair p")).to_have_text(["one", "one"])
    expect(page.locator("#pair h3")).to_contain_text(["Base, without lessons", "told “No meat.”"])
    expect(page.get_by_role("button", name="Compare")).to_be_enabled()
    assert (claw.status()["turns"]["received"], claw.holds("my-secret")) == (0, False)


def test_a_turn_shows_its_hint_and_verdict_under_the_mouse_and_stays_in_its_place(claw, page):
    claw.say([*claw.say([user("question")], "first"), user("wrong")], "second")
    rows = page.locator("#turns li")
    expect(rows.last).to_contain_text("Hint: wrong")
    rows.first.get_by_label("Good").hover()
    claw.http.post("/feedback", json={"completion_id": claw.turns()[1]["completion_id"], "verdict": -1})
    claw.say([user("from another client")], "third")
    expect(page.locator("#counts")).to_contain_text("3 received")
    expect(rows.first).to_contain_text("bad · your own verdict")
    page.mouse.down()
    page.mouse.up()
    assert wait(page, lambda: [turn["reply"] for turn in claw.turns() if turn["verdict"] == 1]) == ["second"]
    page.mouse.move(0, 0)
    expect(rows).to_have_count(3)


def test_thumbs_train_and_a_rollback_asks_first_and_offers_the_version_before(claw, page, monkeypatch):
    go_on, update = threading.Event(), Learner.update
    monkeypatch.setattr(Learner, "update", lambda *given: (go_on.wait(60), update(*given))[1])
    step = claw.status()["updates"][-1]["step"]
    for number in range(4):
        say(page, f"question {number}", f"reply {number}")
    for exchange in page.locator("#messages article").all():
        press(exchange, "Good")
        expect(exchange.get_by_label("Good")).to_have_attribute("aria-pressed", "true")
    expect(page.locator("#batch")).to_contain_text("2 of 2 turns for the next update, and 2 more")
    press(page, "Resume training")
    expect(page.get_by_role("status")).to_contain_text("Learning")
    go_on.set()
    expect(page.locator("#summary")).to_contain_text(f"version {step + 2}")
    expect(page.get_by_role("status")).to_be_hidden()
    expect(page.get_by_label("Version")).to_have_value(str(step + 1))

    page.get_by_label("Version").select_option("0")
    confirm(page, "Roll back", agree=False)
    page.get_by_label("Version").select_option(str(step + 1))
    confirm(page, "Roll back")
    expect(page.locator("#summary")).to_contain_text(f"version {step + 1}")
    assert claw.status()["updates"][-1]["step"] == step + 3


@pytest.mark.parametrize("when", ["streaming", "elsewhere"])
def test_deleting_the_open_conversation_starts_afresh(claw, page, when):
    say(page, "my-secret", "Noted.")
    if when == "streaming":
        go_on = begin_reply(page, "my-secret again")
        confirm(page, "Delete this chat")
        wait(page, lambda: not claw.turns())
        go_on.set()
    else:
        claw.delete(claw.turns()[0]["session_id"])
    expect(page.locator("#messages")).to_be_empty()
    say(page, "afresh", "Hello.")
    assert ([turn["request"] for turn in claw.turns()], claw.holds("my-secret")) == (["afresh"], False)
