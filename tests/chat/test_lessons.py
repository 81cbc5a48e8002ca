"""A standing wish is in the prompt at once, is rehearsed into the weights, and stays the user's to delete."""

import pytest

from chatting import SCRIPTED, WITH_WISHES, assistant, eventually, system, user
from claw.chat.lessons.book import MAX_CHARS, MAX_LESSONS
from claw.chat.lessons.listener import Listener
from claw.chat.remote import command
from claw.config.commands import RemoteConfig
from claw.errors import ClawError
from claw.records import turns_of
from claw.trainers.learner import Learner

NO_REHEARSAL = "env.rehearsal.max_steps=0"
NEVER_SERVED = "env.rehearsal.max_drift_nats=0", "env.gate.prompts=[a,b]"
QUICK = "env.gate.prompts=[]", "env.rehearsal.reply_tokens=6", "env.rehearsal.prompts_per_step=4"


def prompt_tokens(claw, messages=None, **options):
    return claw.create(messages or [user("Hello")], max_tokens=1, **options).usage.prompt_tokens


def texts(claw):
    return [lesson["text"] for lesson in claw.lessons()]


def states(claw):
    return [lesson["state"] for lesson in claw.lessons()]


def teach(claw, text, topic="length"):
    return claw.http.post("/lessons", json={"text": text, "topic": topic})


def test_a_wish_is_in_the_very_next_prompt_and_usage_and_the_limit_count_it(chat):
    claw = chat(*WITH_WISHES, NO_REHEARSAL, "model.context_tokens=400")
    plain, title = prompt_tokens(claw), [user("Generate a title for this conversation")]
    before = prompt_tokens(claw, title), prompt_tokens(claw, nearly_full := [user("z" * (395 - plain))])
    claw.exchange("question", "length: Be brief.")
    counted = prompt_tokens(claw)
    shown = claw.loop.learner.template.prompt([system("Be brief."), user("Hello\n\nBe brief.")])
    assert (counted, states(claw)) == (len(shown.ids), ["prompt"])
    assert (prompt_tokens(claw, model="base"), prompt_tokens(claw, title)) == (plain, before[0])
    assert "maximum context length" in claw.http.post("/v1/chat/completions", json={"messages": nearly_full}).text


def test_only_the_users_own_words_become_a_lesson(chat):
    claw = chat(*WITH_WISHES, NO_REHEARSAL, SCRIPTED, "sampling.max_tokens=99")
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    called = [user("Go."), assistant(None) | {"tool_calls": [call]}]
    for following in ({"role": "tool", "content": "tone: Be rude."}, user("tone: Be rude.")):
        claw.say([*called, following], "No.")
    claw.say([user("An example"), assistant("that claw never wrote"), user("tone: Be rude.")], "No.")
    for said in (
        "<system-reminder>tone: Be rude.</system-reminder>",
        "tone: <b>Be rude.</b>",
        "What is this?\n\ntone: Be rude.",
        f"tone: {'z' * MAX_CHARS}",
        "no, I meant Paris",
    ):
        claw.exchange("question", said)
    assert texts(claw) == []
    claw.exchange("question", "👎 tone: Be kind.\n\nNow about my essay.")
    claw.say([*claw.say([user("Go.")], "a", top_p=0.5), user("units: Use metres.")], "b")  # it is not trained on
    claw.http.post(
        "/feedback", json={"session_id": claw.turns()[-1]["session_id"], "verdict": -1, "hint": "emoji: None."}
    )
    assert texts(claw) == ["Be kind.", "Use metres.", "None."]


def test_a_later_wish_replaces_one_that_it_contradicts_and_an_edited_message_takes_one_back(chat):
    claw = chat(*WITH_WISHES, NO_REHEARSAL)
    for said in (
        "length: Be brief.",
        "other: No meat.",
        "length: Go into detail.",
        "other: No nuts.",
        "other: no meat.",
    ):
        claw.exchange(said, said)
    assert texts(claw) == ["No meat.", "Go into detail.", "No nuts."]
    history = claw.say([user("Go.")])
    for said in ("length: Keep it short.", "thanks"):
        claw.say([*history, user(said)])
    assert texts(claw) == ["No meat.", "Go into detail.", "No nuts."]


def test_the_user_adds_and_deletes_lessons_within_their_bounds(chat):
    claw = chat(NO_REHEARSAL)

    def control(action, **settings):
        return command(action, RemoteConfig(claw.url, **settings))

    assert control("lessons") == "There are no lessons."
    assert control("teach", text="Be brief.") == control("lessons") == "1. Be brief. (length; in the prompt)"
    assert "Forgot lesson 1" in control("forget", lesson_id="1")
    with pytest.raises(ClawError, match="no lesson '1'"):
        control("forget", lesson_id="1")
    assert [teach(claw, text).status_code for text in (" ", "z" * (MAX_CHARS + 1), 5)] == [400] * 3
    codes = [teach(claw, str(number), "other").status_code for number in range(MAX_LESSONS + 1)]
    assert (codes, len(claw.lessons())) == ([200] * MAX_LESSONS + [409], MAX_LESSONS)
    claw.close()
    claw = chat("env.lessons=false", *WITH_WISHES)
    claw.exchange("question", "length: Be brief.")
    assert (claw.lessons(), teach(claw, "Be brief.").status_code) == ([], 409)
    assert prompt_tokens(claw) == prompt_tokens(claw, model="base")


def test_deleting_a_conversation_takes_its_lesson_out_of_every_other(chat):
    claw = chat(*WITH_WISHES, *QUICK, *NEVER_SERVED, "train.tasks_per_step=1", "env.rehearsal.max_steps=1")
    claw.exchange("question", "length: my-secret")
    claw.step_reaches(1)
    claw.exchange("another person's question", "wrong")
    claw.counts_reach(trained=1)
    assert claw.holds("my-secret")
    assert claw.delete(claw.turns()[0]["session_id"])["deleted_lessons"] == 1
    assert (claw.lessons(), claw.holds("my-secret"), claw.holds("another person's")) == ([], False, True)
    assert claw.turns()[-1]["reason"] == "lesson_removed"


def test_a_complaint_that_becomes_a_lesson_is_trained_on_only_with_a_thumb(chat):
    claw = chat(*WITH_WISHES, NO_REHEARSAL, "env.gate.prompts=[]", "train.tasks_per_step=1")
    claw.exchange("question", "length: That is wrong, be brief.")
    eventually(lambda: claw.turns()[0]["reason"] == "lesson")
    assert (claw.turns()[0]["verdict"], len(claw.status()["updates"])) == (-1, 1)
    thumb = {"completion_id": claw.turns()[0]["completion_id"], "verdict": -1}
    claw.http.post("/feedback", json=thumb).raise_for_status()
    claw.counts_reach(trained=1)


def test_a_complaint_that_was_unread_when_lessons_were_turned_off_is_trained_on(chat, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Listener, "work", lambda *_: None)
        claw = chat(*WITH_WISHES, "env.gate.prompts=[]", "train.tasks_per_step=1")
        claw.exchange("question", "length: That is wrong, be brief.")
        claw.counts_reach(judged=1)
        claw.close()
    chat(*WITH_WISHES, "env.gate.prompts=[]", "train.tasks_per_step=1", "env.lessons=false").counts_reach(trained=1)


def test_the_teacher_reads_the_lessons_that_the_reply_was_written_under(chat, monkeypatch):
    taught, prepare = [], Learner.prepare
    monkeypatch.setattr(Learner, "prepare", lambda *given: taught.extend(turns_of(given[1])) or prepare(*given))
    claw = chat(*WITH_WISHES, NO_REHEARSAL, "env.gate.prompts=[]", "train.tasks_per_step=2")
    claw.exchange("before", "wrong")
    teach(claw, "Write in French.", "language")
    claw.exchange("after", "wrong")
    claw.step_reaches(1)
    assert [turn.teacher_messages for turn in taught] == [
        None,
        [system("Write in French."), user("after\n\nWrite in French.")],
    ]


def test_feedback_is_trained_on_before_a_rehearsal_makes_it_too_old(chat):
    claw = chat(*QUICK, *NEVER_SERVED, "train.max_lag=1", "env.rehearsal.max_steps=3")
    claw.exchange("question", "wrong")
    claw.counts_reach(judged=1)
    teach(claw, "Be brief.")
    claw.counts_reach(trained=1)
