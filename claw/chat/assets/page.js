// The panels around the chat: learning, versions, the comparison and the turns. It keeps the whole page up to date.
import { NO_ANSWER, call, stream } from "./api.js";
import { addressOf, deleteConversation, refreshChat, showNotices } from "./chat.js";
import { $, acting, button, complain, make, steadyList } from "./dom.js";
import { showLessons } from "./lessons.js";
import { markdown } from "./markdown.js";
import { fetchSessions } from "./sessions.js";
import { thumbs } from "./thumbs.js";

const VERDICTS = { "1": "good", "0": "neutral", "-1": "bad" };
const UPDATING = { lessons: "Rehearsing lessons…", feedback: "Learning from feedback…", forgetting: "Taking a lesson out of the weights…" };
const REASONS = {
  lesson: "the feedback was taken as a wish for later replies",
  no_signal: "the feedback gave no verdict or hint that the method uses",
  doubtful_link: "it was unclear which reply the feedback was for",
  expired: "no feedback came in time",
  session_done: "the conversation ended there",
  too_old: "too many updates have been made since",
  judge_failed: "the judge gave no usable answer",
  rejected_by_gate: "the update that they made did not pass the gate",
  top_p_or_top_k: "the client sets top_p or top_k; leave them out to train",
  response_format: "the reply was constrained",
  disconnected: "the client left in mid-reply",
  greedy: "the client asks for temperature 0, so there were no candidates to compare",
  reward_model_failed: "the reward model gave no usable score",
  scoring_failed: "scoring the candidates failed or took too long",
  reward_error: "the reward function raised an error",
  bad_reward: "the reward was no finite number",
  update_failed: "the run stopped three times in their update",
  base_model: "the base model wrote the reply",
  lesson_removed: "a lesson in their prompt came from a conversation that was deleted",
};
let paused = false;
let servedBefore = null;
let hovering = false; // over the turns, with a mouse

const turnKey = (turn) => `${turn.completion_id} ${turn.choice}`;
const drawTurns = steadyList($("turns"), turnKey, (turn) => {
  const excerpt = (label, text, className = "") => text && make("div", [make("b", `${label}: `), text], `excerpt ${className}`);
  const score = turn.score === null ? null : `score ${turn.score.toFixed(2)}, place ${turn.choice + 1}`;
  const by = turn.judged_by === "user" ? "your own verdict" : turn.votes.length > 1 ? `votes ${JSON.stringify(turn.votes)}` : null;
  const facts = [score, by, turn.state, turn.reason].filter(Boolean).join(" · ");
  const link = Object.assign(make("a", `${turn.session_id}, turn ${turn.turn}`), { href: addressOf(turn.session_id) });
  const verdict = VERDICTS[turn.verdict];
  return make("li", [
    // The buttons come first, so that they stay where they are when the rest grows.
    make("div", [
      ...thumbs(turn),
      button("Delete", () => deleteConversation(turn.session_id), "Delete the conversation"),
      make("span", [verdict && make("b", verdict, verdict), `${verdict ? " · " : ""}${facts} · `, link], "note"),
    ], "bar"),
    excerpt("Request", turn.request),
    excerpt("Reply", turn.reply),
    excerpt("Next", turn.next_state),
    excerpt("Hint", turn.hint),
  ]);
});

// Under the mouse, rows are kept up to date where they are, and new ones wait until it has left.
function showTurns(turns) {
  const drawn = new Set([...$("turns").children].map((row) => row.key));
  drawTurns(turns.filter((turn) => !hovering || drawn.has(turnKey(turn))));
}

function showVersions({ updates, policy_version: served }) {
  const { step, outcome, version, detail } = updates.at(-1);
  const said = { base: "No update yet.", accepted: `Version ${step} passed the gate.`, rejected: `Update ${step} was rejected.`, rollback: `Rolled back to version ${version}.` };
  Object.assign($("latest"), { textContent: `${said[outcome]} ${detail}`, className: outcome === "rejected" ? "note bad" : "note" });
  const options = updates.filter((one) => one.kept && one.step !== served).reverse().map((one) => {
    const liked = one.good + one.bad ? `, ${one.good} of ${one.good + one.bad} good` : "";
    return new Option(`${one.step ? `Version ${one.step}` : "Base"}${liked}`, one.step);
  });
  const select = $("rollback").version;
  const texts = (some) => [...some].map((option) => option.text).join();
  $("rollback").hidden = !options.length;
  if (texts(options) === texts(select.options)) return;
  const chosen = served === servedBefore ? select.value : options.find((option) => option.value < served)?.value;
  options.forEach((option) => (option.selected = option.value === chosen));
  servedBefore = served;
  select.replaceChildren(...options);
}

function showStatus(status) {
  const { batch, turns: counts } = status;
  paused = status.paused;
  $("summary").textContent = `Serving version ${status.policy_version} of ${status.model}`;
  Object.assign($("updating"), { textContent: UPDATING[status.updating] ?? "", hidden: !status.updating });
  $("pause").textContent = paused ? "Resume training" : "Pause training";
  Object.assign($("progress"), { max: batch.size, value: batch.ready });
  const due = paused ? ". Training is paused." : batch.ready && batch.due_in_s ? `, or in ${Math.ceil(batch.due_in_s)} s` : "";
  const more = batch.ready > batch.size ? `, and ${batch.ready - batch.size} more after it` : "";
  $("batch").textContent = `${Math.min(batch.ready, batch.size)} of ${batch.size} turns for the next update${more}${due}`;
  $("counts").textContent = ["received", "waiting", "judged", "trained"].map((state) => `${counts[state]} ${state}`).join(", ");
  const why = ([reason, count]) => make("li", `${count} skipped (${reason}): ${REASONS[reason] ?? "housekeeping, not conversation"}`);
  $("skipped").replaceChildren(...Object.entries(counts.skipped).map(why));
  showVersions(status);
}

let asked = 0;
let answered = 0;

async function refresh() {
  const number = ++asked;
  try {
    const routes = ["status", "turns?newest=100", "lessons"];
    const answers = [...routes.map((route) => call("GET", route)), fetchSessions(), refreshChat()];
    const [status, { turns }, book, showSessions] = await Promise.all(answers);
    if (number < answered) return; // a later answer is on show already
    answered = number;
    if ($("complaint").textContent === NO_ANSWER) complain("");
    showStatus(status);
    showSessions();
    showLessons(book);
    showNotices([...book.lessons, ...book.set_aside]);
    showTurns(turns.filter((turn) => turn.request || turn.reply).reverse()); // housekeeping has no text
  } catch (error) {
    $("summary").textContent = error.message;
  }
}

async function compare(form) {
  const [status, { lessons }] = await Promise.all([call("GET", "status"), call("GET", "lessons")]);
  const told = lessons.filter((lesson) => lesson.state === "prompt").map((lesson) => `“${lesson.text}”`);
  $("current").textContent = `Version ${status.policy_version}, ${told.length ? `told ${told.join(" ")}` : "without lessons"}`;
  $("pair").hidden = false;
  const request = { messages: [{ role: "user", content: form.text.value }], seed: Date.now(), turn_type: "compare" };
  await Promise.all(["base", "policy"].map(async (model) => {
    $(model).replaceChildren();
    const ending = await stream({ ...request, model }, (text) => $(model).replaceChildren(markdown(text)));
    if (ending === "length") $(model).append(make("p", "Cut off at the length limit.", "note bad"));
  }));
}

async function rollBack(form) {
  const version = Number(form.version.value);
  const question = `Serve ${version ? `version ${version}` : "the base model"} in every conversation, without what was learned after it?`;
  if (confirm(question)) await call("POST", "rollback", { version });
}

$("compare").onsubmit = acting(compare);
$("rollback").onsubmit = acting(rollBack);
$("dismiss").onclick = () => complain("");
$("turns").onpointerenter = (event) => (hovering = event.pointerType === "mouse");
$("turns").onpointerleave = () => (hovering = false);
$("pause").onclick = acting(() => call("POST", paused ? "resume" : "pause"));
addEventListener("acted", refresh);
(async function poll() {
  await refresh();
  setTimeout(poll, 1000);
})();
