"""A lesson never costs the user something that they had. The tests share one chat, whose training is paused."""

from contextlib import closing

import pytest

from chatting import SCRIPTED, WITH_WISHES, Running, chat_arguments, eventually, user
from claw.chat.lessons.book import MAX_LESSONS
from claw.records import turns_of


@pytest.fixture(scope="module")
def server(model_path, tmp_path_factory):
    arguments = *chat_arguments(model_path, tmp_path_factory.mktemp("run")), *WITH_WISHES, SCRIPTED
    with closing(Running([*arguments, "sampling.max_tokens=99"])) as running:
        running.http.post("/pause")
        yield running


@pytest.fixture
def claw(server):
    server.empty()
    return server


def wish(claw, session, words):
    """Returns the newest lesson in use."""
    named = {"extra_body": {"session_id": session}}
    claw.say([*claw.say([user(f"from {session}")], "Well.", **named), user(words)], "I see.", **named)
    return claw.lessons()[-1]


def thumb(claw):
    answer = claw.create([user("another question")], "An answer.")
    claw.http.post("/feedback", json={"completion_id": answer.id, "verdict": 1}).raise_for_status()
    return lambda: next(turn["reason"] or turn["state"] for turn in claw.turns() if turn["completion_id"] == answer.id)


def book(claw):
    """The texts of those in use, and of those that are set aside."""
    listed = claw.http.get("/lessons").json()
    return tuple([lesson["text"] for lesson in listed[name]] for name in ("lessons", "set_aside"))


def test_only_a_contradiction_replaces_a_lesson_and_the_old_one_can_be_brought_back(claw):
    old = wish(claw, "a", "layout: No tables")
    wish(claw, "b", "layout: no headings")
    wish(claw, "c", "other: Suggest only restaurants with tables outside.")
    assert len(claw.lessons()) == 3
    claw.delete("c")
    wish(claw, "d", "layout: Use tables.")
    assert book(claw) == (["no headings", "Use tables."], ["No tables"])
    assert claw.http.post(f"/lessons/{old['id']}/restore").json()["state"] == "prompt"
    assert book(claw) == (["No tables", "no headings"], ["Use tables."])
    claw.delete("d")
    assert not claw.holds("Use tables.")


def test_the_same_words_in_another_case_or_without_a_full_stop_are_one_lesson(claw):
    for text in ("Use metric units.", "use metric units"):
        claw.http.post("/lessons", json={"text": text}).raise_for_status()
    assert book(claw) == (["Use metric units."], [])


def test_a_language_without_a_keyword_replaces_another(claw):
    wish(claw, "a", "language: Write in German.")
    wish(claw, "b", "language: Réponds en français.")
    assert book(claw) == (["Réponds en français."], ["Write in German."])


def test_undo_takes_back_only_that_conversations_wish_and_brings_back_what_it_replaced(claw):
    wish(claw, "a", "length: Be brief.")
    wish(claw, "b", "length: Go into detail.")
    undo = f"/lessons/{wish(claw, 'c', 'length: Go into detail.')['id']}/undo"
    assert claw.http.post(undo, json={"session_id": "b"}).json() == {"forgotten": False}
    assert book(claw) == (["Go into detail."], ["Be brief."])
    assert claw.http.post(undo, json={"session_id": "c"}).json() == {"forgotten": True}
    assert book(claw) == (["Be brief."], [])


def test_deleting_a_conversation_brings_back_what_its_lesson_replaced(claw):
    wish(claw, "a", "layout: No tables")
    wish(claw, "b", "layout: Use tables.")
    claw.delete("b")
    assert book(claw) == (["No tables"], [])


def test_undo_keeps_a_thumb_and_drops_the_wish_that_came_with_it(claw):
    lesson = wish(claw, "a", "length: Be brief. 👎")
    assert (claw.turns()[0]["verdict"], claw.turns()[0]["hint"]) == (-1, "length: Be brief.")
    claw.http.post(f"/lessons/{lesson['id']}/undo", json={"session_id": "a"}).raise_for_status()
    assert [(turn.verdict, turn.hint) for turn in turns_of(claw.store.queue())] == [(-1, None)]


def test_a_typed_lesson_has_its_topic_replaces_what_it_contradicts_and_is_rehearsed(claw):
    wish(claw, "a", "length: Answer in one short sentence.")
    typed = claw.http.post("/lessons", json={"text": "Answer in two sentences."}).json()
    assert (typed["topic"], book(claw)) == ("length", ([typed["text"]], ["Answer in one short sentence."]))
    assert claw.loop.source._rehearsal.next_lesson().id == typed["id"]


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_lesson_that_two_conversations_asked_for_stays_until_both_are_deleted(claw, order, monkeypatch):
    scorer = claw.loop.source.components.scorer
    find = scorer.find_wishes

    def find_before_the_hash(remarks):
        return find([remark._replace(words=remark.words.partition(" #")[0]) for remark in remarks])

    monkeypatch.setattr(scorer, "find_wishes", find_before_the_hash)
    for session in "ab":
        wish(claw, session, f"length: Be brief. #secret-{session}")
    fate, (first, second) = thumb(claw), order
    assert claw.delete(first)["deleted_lessons"] == 0
    (lesson,) = claw.lessons()
    assert (lesson["session_id"], lesson["words"][-8:]) == (second, f"secret-{second}")
    assert (fate(), claw.holds(f"secret-{first}")) == ("judged", False)
    assert claw.delete(second)["deleted_lessons"] == 1
    assert (fate(), claw.holds("Be brief.")) == ("lesson_removed", False)


@pytest.mark.parametrize("change", ["forget", "undo", "edit", "replace"])
def test_changing_a_lesson_keeps_queued_thumbs_until_its_conversation_is_deleted(claw, change):
    route = f"/lessons/{wish(claw, 'a', 'length: Be brief, my-secret.')['id']}"
    fate = thumb(claw)
    method, route, body = {
        "forget": ("DELETE", route, None),
        "undo": ("POST", f"{route}/undo", {"session_id": "a"}),
        "edit": ("PUT", route, {"text": "Be quick."}),
        "replace": ("POST", "/lessons", {"text": "Go into detail."}),
    }[change]
    claw.http.request(method, route, json=body).raise_for_status()
    assert (fate(), claw.status()["batch"]["ready"], "my-secret" in str(claw.lessons())) == ("judged", 1, False)
    claw.delete("a")
    assert (fate(), claw.holds("my-secret")) == ("lesson_removed", False)


def test_a_reply_that_is_being_written_outlives_a_forgotten_lesson_and_not_a_deleted_one(claw):
    route = f"/lessons/{wish(claw, 'a', 'length: my-secret')['id']}"
    claw.create([user("Go.")], lambda: claw.http.delete(route) and "Gone.")
    assert claw.turns()[-1]["state"] == "waiting"
    wish(claw, "a", "length: my-secret")
    claw.create([user("Go.")], lambda: claw.delete("a") and "Gone.")
    assert (claw.turns()[-1]["reason"], claw.holds("my-secret")) == ("lesson_removed", False)


def test_a_seventeenth_lesson_is_set_aside_until_there_is_room(claw):
    ids = [claw.http.post("/lessons", json={"text": str(number)}).json()["id"] for number in range(MAX_LESSONS)]
    wish(claw, "a", "tone: That is wrong. Be kind.")
    eventually(lambda: claw.status()["batch"]["ready"] == 1)  # meanwhile the complaint counts as feedback
    (waiting,) = claw.http.get("/lessons").json()["set_aside"]
    restore = f"/lessons/{waiting['id']}/restore"
    assert (waiting["state"], claw.http.post(restore).status_code) == ("no_room", 409)
    edited = claw.http.put(f"/lessons/{ids[0]}", json={"text": "An edit needs no room."}).raise_for_status().json()
    claw.http.delete(f"/lessons/{edited['id']}")
    assert claw.http.post(restore).json()["state"] == "prompt"


def test_conversations_are_listed_by_their_last_turn_in_pages_that_new_ones_do_not_shift(claw):
    def ask(session, text, **options):
        claw.create([user(text)], "Yes.", extra_body={"session_id": session} | options)

    for session in ("a", "/b//c", "d", "e"):
        ask(session, f"from {session}")
    ask("a", "again")
    ask("d", "Make a title.", turn_type="side")
    ask("hidden", "Make a title.", turn_type="side")
    first = claw.http.get("/sessions?limit=2").json()
    ask("f", "meanwhile")
    second = claw.http.get(f"/sessions?limit=2&before={first['next']}").json()
    listed = [(one["session_id"], one["title"], one["turns"]) for one in first["sessions"] + second["sessions"]]
    assert listed == [("a", "from a", 2), ("e", "from e", 1), ("d", "from d", 1), ("/b//c", "from /b//c", 1)]
    assert second["next"] is None
    assert [turn["request"] for turn in claw.http.get("/sessions/%2Fb%2F%2Fc").json()["turns"]] == ["from /b//c"]
    refused = ("/sessions?limit=0", "/sessions?before=x", f"/sessions?before={2**63}", "/sessions/hidden")
    assert [claw.http.get(route).status_code for route in refused] == [400, 400, 400, 404]


def test_all_of_a_judges_hints_are_queued_with_the_turn(claw, monkeypatch):
    def score(groups):
        (turn,) = turns_of(groups)
        turn.verdict, turn.hint, turn.hints = -1, "Left.", ["Left.", "Go left."]

    monkeypatch.setattr(claw.loop.source.components.scorer, "score", score)
    claw.exchange("question", "no")
    (turn,) = turns_of(eventually(claw.store.queue))
    assert (turn.hint, turn.hints) == ("Left.", ["Left.", "Go left."])
