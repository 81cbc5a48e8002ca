// The open conversation. The address holds its id, and the text comes from the server, so a deletion leaves none.
import { callSession, stream } from "./api.js";
import { $, acting, button, complain, make, showRows } from "./dom.js";
import { lessonNotice } from "./lessons.js";
import { markdown } from "./markdown.js";
import { thumbs } from "./thumbs.js";

const CUT_OFF = { length: "Cut off at the length limit.", disconnected: "Cut off before its end." };
const WHOLE_CONTEXT = 1e9; // tokens; the server lowers it to what fits

export let session = null; // null until a new conversation's first message
let turns = [];
let lessons = [];
let changes = 0; // counts this page's own, after which an earlier answer of the server is out of date
// By conversation, the exchange that the server has not stored yet. It goes on while another conversation is open.
const drafts = new Map();

export const addressOf = (id) => `#chat=${encodeURIComponent(id)}`;

function openAddress() {
  session = new URLSearchParams(location.hash.slice(1)).get("chat");
  turns = [];
  changes++;
  draw();
  $("conversation").scrollIntoView({ block: "nearest" });
  dispatchEvent(new Event("acted"));
}

function close(id) {
  drafts.get(id)?.stop?.();
  drafts.delete(id);
  if (id !== session) return;
  history.replaceState(null, "", "#");
  openAddress();
}

export async function deleteConversation(id) {
  if (!confirm("Delete this whole conversation, and the lessons that only it asked for?")) return;
  await callSession("DELETE", id);
  close(id);
}

// Each begins with the user's message, or else with the result of the tool that the model had called.
function exchanges() {
  const stored = turns.map((turn, index) => {
    const isResult = turns[index - 1]?.next_role === "tool";
    return { ...turn, isResult, request: isResult ? turns[index - 1].next_state : turn.request };
  });
  const draft = drafts.get(session);
  return draft ? [...stored.slice(0, draft.place), draft] : stored;
}

function exchange({ turn, isWriting, isLast, notices }) {
  const retry = () => ask(turn.request, exchanges().length - 1, turn.cut_off === "length" ? WHOLE_CONTEXT : null);
  const ending = turn.cut_off ? [make("span", CUT_OFF[turn.cut_off], "note bad"), isLast && button("Retry", retry)] : [];
  return make("article", [
    make("div", turn.request, turn.isResult ? "excerpt note" : "user"),
    make("div", markdown(turn.reply), isWriting ? "text writing" : "text"),
    make("div", [...(turn.turn ? thumbs(turn) : []), ...ending], "bar"),
    ...notices.map((lesson) => lessonNotice(lesson, lessons, session)),
  ]);
}

function draw() {
  const [box, shown] = [$("messages"), exchanges()];
  const items = shown.map((turn, place) => ({ turn, place, isWriting: Boolean(turn.stop), isLast: place === shown.length - 1, notices: [] }));
  for (const lesson of lessons) {
    const wish = lesson.asked.findLast((one) => one.session_id === session && session);
    if (wish) (items.find((item) => item.turn.turn > wish.turn) ?? items.at(-1))?.notices.push(lesson);
  }
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 60;
  showRows(box, items, (item) => item.place, exchange);
  if (atEnd) box.scrollTop = box.scrollHeight;
  const writing = Boolean(drafts.get(session)?.stop);
  [$("send").hidden, $("stop").hidden, $("erase").hidden] = [writing, !writing, !session];
  $("title").textContent = shown[0]?.request ?? "New chat";
  document.title = `${$("title").textContent.slice(0, 60)} · claw`;
}

export function showNotices(all) {
  lessons = all;
  draw();
}

export async function refreshChat() {
  if (!session) return;
  const before = changes;
  const stored = (await callSession("GET", session))?.turns;
  if (before !== changes) return;
  const draft = drafts.get(session);
  if (!stored && (!draft || turns.length || draft.isStored)) {
    if (!turns.length) complain("That conversation is not stored. It may have been deleted.");
    return close(session);
  }
  turns = stored ?? [];
  const hasArrived = (one) => turns.some((turn) => turn.completion_id === one.completion_id);
  if (draft && !draft.stop && (draft.isStored || hasArrived(draft))) drafts.delete(session);
  draw();
}

// Asks for the reply at this place in the open conversation.
async function ask(request, place, maxTokens) {
  const said = exchanges().slice(0, place).flatMap((turn) => [["user", turn.request], ["assistant", turn.reply]]);
  const messages = [...said, ["user", request]].map(([role, content]) => ({ role, content }));
  const [id, controller] = [session, new AbortController()];
  const draft = { request, reply: "", place, stop: () => controller.abort() };
  const update = (fields) => {
    Object.assign(draft, fields);
    draw();
  };
  drafts.set(id, draft);
  changes++;
  draw();
  $("messages").scrollTop = $("messages").scrollHeight;
  try {
    const body = { messages, session_id: id, turn_type: "verbatim", max_tokens: maxTokens };
    await stream(body, (reply, completion_id) => update({ reply, completion_id }), controller.signal);
    draft.isStored = true;
  } catch (error) {
    draft.cut_off = "disconnected";
    if (error.name === "AbortError") return;
    if (!draft.completion_id) drafts.delete(id); // it was refused, or never arrived
    throw error;
  } finally {
    changes++;
    update({ stop: null });
  }
}

async function send(form) {
  const request = form.text.value.trim();
  if (!request || drafts.get(session)?.stop) return;
  await refreshChat(); // or a conversation that was deleted elsewhere would be sent again
  const isNew = !session;
  session ??= `page-${[...crypto.getRandomValues(new Uint32Array(2))].map((part) => part.toString(16)).join("")}`;
  history.replaceState(null, "", addressOf(session));
  const id = session;
  form.reset();
  $("send").disabled = false; // for another conversation, while this reply is written
  await ask(request, turns.length, null).catch((error) => {
    if (!drafts.has(id)) form.text.value ||= request;
    if (!drafts.has(id) && isNew) close(id);
    throw error;
  });
}

addEventListener("hashchange", openAddress);
openAddress();
$("chat").onsubmit = acting(send);
$("chat").text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("send").click();
};
$("stop").onclick = (event) => event.detail > 1 || drafts.get(session).stop(); // it appears where Send was
$("new").onclick = () => {
  location.hash = "";
  $("chat").text.focus();
};
$("erase").onclick = acting(() => deleteConversation(session));
