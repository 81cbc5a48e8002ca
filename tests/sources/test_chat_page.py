import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from chatting import SCRIPTED, ScriptedEngine

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>"


@pytest.mark.slow
def test_the_page_chats_shows_what_was_learned_and_its_buttons_work(chat, monkeypatch):
    monkeypatch.setenv("CLAW_API_KEY", "key")
    claw = chat(SCRIPTED, "train.tasks_per_step=2", "sampling.max_tokens=99", key="key")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_context(http_credentials={"username": "", "password": "key"}).new_page()
        troubles, dialogs = [], []
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("request", lambda request: request.url.startswith(claw.url) or troubles.append(request.url))
        page.on("dialog", lambda dialog: (dialogs.append(dialog.type), dialog.accept()))
        page.goto(claw.url)

        def press(name):
            page.get_by_role("button", name=name).first.click()

        ScriptedEngine.script += [HOSTILE, "Better."]
        for text in ("hello", f"wrong {HOSTILE}"):
            page.get_by_label("Message").fill(text)
            press("Send")
        expect(page.locator("#messages p")).to_have_text(["hello", HOSTILE, f"wrong {HOSTILE}", "Better."])
        first = page.locator("#turns tr").last
        expect(first.locator("td")).to_contain_text([HOSTILE, f"wrong {HOSTILE}", "bad", "judged"])
        expect(page.locator("#batch")).to_contain_text("1 of 2")

        press("Pause training")
        expect(page.locator("#batch")).to_contain_text("paused")
        press("Good")
        expect(page.locator("#batch")).to_contain_text("2 of 2")
        press("Resume training")
        expect(page.locator("#summary")).to_contain_text("version 1")
        expect(first).to_contain_text("trained")

        ScriptedEngine.script += ["one", "one"]
        page.get_by_label("Prompt").fill("anything")
        press("Compare")
        expect(page.locator("#pair p")).to_have_text(["one", "one"])
        expect(page.locator("#skipped")).to_contain_text("2 skipped")

        press("Roll back")
        expect(page.locator("#summary")).to_contain_text("version 0")
        first.get_by_role("button", name="Delete").dispatch_event("click")
        expect(page.locator("#turns tr")).to_have_count(2)

        page.get_by_label("Message").fill("z" * 3000)
        press("Send")
        expect(page.get_by_role("alert")).to_contain_text("maximum context length")
        expect(page.get_by_label("Message")).to_have_value("z" * 3000)
    assert (troubles, dialogs) == ([], ["confirm"])
