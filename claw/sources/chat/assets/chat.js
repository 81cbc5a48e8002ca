// The open conversation. The browser keeps only its id, and the text comes from the server, so a deletion leaves none.
import { call, stream } from "./api.js";
import { $, acting, make } from "./dom.js";
import { markdown } from "./markdown.js";
import { thumbs } from "./thumbs.js";

let session = localStorage.session;
let turns = [];
let writing = null; // stops the reply that is being written
let changes = 0; // counts this page's own, after which an earlier answer of the server is out of date

function startAfresh() {
  writing?.abort();
  const random = crypto.getRandomValues(new Uint32Array(2));
  localStorage.session = session = `page-${[...random].map((part) => part.toString(16)).join("")}`;
  [turns, writing] = [[], null];
  changes++;
  $("messages").replaceChildren();
}

export async function deleteConversation(id) {
  if (!confirm("Delete this whole conversation, and its lessons?")) return;
  const stored = id !== session || turns.length || writing;
  if (id === session) startAfresh();
  if (stored) await call("DELETE", `sessions/${encodeURIComponent(id)}`);
}

function exchange(turn) {
  const rating = make("div", turn.completion_id ? thumbs(turn) : [], "bar");
  return make("article", [make("div", turn.request, "user"), make("div", markdown(turn.reply), "text"), rating]);
}

function keepingTheEnd(change) {
  const box = $("messages");
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 60;
  change();
  if (atEnd) box.scrollTop = box.scrollHeight;
}

export async function refreshChat() {
  if (writing) return;
  const before = changes;
  const answer = await call("GET", `turns?session_id=${encodeURIComponent(session)}`);
  if (before !== changes) return;
  const stored = answer.turns.filter((turn) => turn.choice === 0);
  if (turns.length && !stored.length) return startAfresh(); // it was deleted elsewhere
  const look = (turn) => turn && JSON.stringify([turn.completion_id, turn.open, turn.judged_by === "user" && turn.verdict]);
  keepingTheEnd(() => stored.forEach((turn, index) => {
    const shown = $("messages").children[index];
    if (!shown) $("messages").append(exchange(turn));
    else if (shown.dataset.id !== turn.completion_id) shown.replaceWith(exchange(turn));
    else if (look(turn) !== look(turns[index])) shown.lastChild.replaceChildren(...thumbs(turn));
    $("messages").children[index].dataset.id = turn.completion_id;
  }));
  turns = stored;
}

async function send(form) {
  const request = form.text.value.trim();
  if (!request || writing) return;
  form.reset();
  const shown = exchange({ request, reply: "" });
  try {
    await refreshChat(); // or a conversation that was deleted elsewhere would be sent again
    const messages = turns.flatMap((turn) => [{ role: "user", content: turn.request }, { role: "assistant", content: turn.reply }]);
    messages.push({ role: "user", content: request });
    writing = new AbortController();
    changes++;
    $("messages").append(shown);
    $("messages").scrollTop = $("messages").scrollHeight;
    const show = (text) => keepingTheEnd(() => shown.children[1].replaceChildren(...markdown(text)));
    await stream({ messages, session_id: session, turn_type: "verbatim" }, show, writing.signal);
    turns.push({}); // so that finding none on the server means a deletion
  } catch (error) {
    if (error.name === "AbortError") return;
    shown.remove();
    form.text.value ||= request;
    throw error;
  } finally {
    writing = null;
  }
}

if (!session) startAfresh();
$("chat").onsubmit = acting(send);
$("chat").text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("chat").querySelector("button").click();
};
$("new").onclick = startAfresh;
$("erase").onclick = acting(() => deleteConversation(session));
