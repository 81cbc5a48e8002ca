// All text goes in through textContent, so nothing that a user or a model wrote is read as markup.
const $ = (id) => document.getElementById(id);
const VERDICTS = { "1": "good", "0": "neutral", "-1": "bad" };
const REASONS = {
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
};
let conversation = [];
let paused = false;
let drawn = "";

function make(tag, content, className = "") {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...[content].flat().filter((part) => part != null));
  return element;
}

function complain(message) {
  Object.assign($("problem"), { textContent: message, hidden: !message });
}

async function call(method, route, body) {
  // An address that holds the key may not be fetched, so routes are resolved against the bare origin.
  const response = await fetch(new URL(route, location.origin + location.pathname), { method, body: JSON.stringify(body) });
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

function acting(action) {
  return async (event) => {
    event.preventDefault();
    const pressed = event.submitter ?? event.target;
    pressed.disabled = true;
    complain("");
    await action(event.target).catch((error) => complain(error.message));
    pressed.disabled = false;
    refresh();
  };
}

function button(label, action, title = label) {
  return Object.assign(make("button", label), { onclick: acting(action), title });
}

async function stream(request, target) {
  const response = await call("POST", "v1/chat/completions", { ...request, stream: true });
  let unread = "";
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const chunk of events.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)))) {
      if (chunk.error) throw new Error(chunk.error.message);
      target.textContent += chunk.choices[0].delta.content ?? "";
    }
    target.parentElement?.scrollTo(0, target.parentElement.scrollHeight);
  }
}

function updateRow(update, served) {
  const judged = update.good + update.bad;
  const back = () => call("POST", "rollback", { version: update.step });
  const outcome = update.outcome === "rollback" ? `rollback to ${update.version}` : update.outcome;
  return make("tr", [
    make("td", update.step),
    make("td", [make("div", outcome, update.outcome === "rejected" ? "bad" : ""), make("div", update.detail, "note")]),
    make("td", judged ? `${update.good} of ${judged} good` : ""),
    make("td", update.step === served ? make("span", "served", "good") : update.kept ? button("Roll back", back) : null),
  ]);
}

function turnRow(turn) {
  const rate = (verdict) => () => call("POST", "feedback", { completion_id: turn.completion_id, choice: turn.choice, verdict });
  const erase = async () => confirm("Delete this whole conversation?") && call("DELETE", `sessions/${encodeURIComponent(turn.session_id)}`);
  const by = turn.judged_by === "user" ? "your own verdict" : turn.votes.length > 1 ? `votes ${JSON.stringify(turn.votes)}` : null;
  const score = turn.score === null ? null : `score ${turn.score.toFixed(2)}, place ${turn.choice + 1}`;
  return make("tr", [
    make("td", [make("div", turn.request, "note"), make("div", turn.reply)]),
    make("td", make("div", turn.next_state)),
    make("td", [make("div", score), make("div", VERDICTS[turn.verdict], VERDICTS[turn.verdict]), make("div", by, "note"), make("div", turn.hint, "note")]),
    make("td", [make("div", turn.state), make("div", turn.reason, "note"), make("div", `${turn.session_id}, turn ${turn.turn}`, "note")]),
    make("td", [...(turn.open ? [button("Good", rate(1)), button("Bad", rate(-1))] : []), button("Delete chat", erase, "Delete the conversation")]),
  ]);
}

let asked = 0;
let answered = 0;

async function refresh() {
  const number = ++asked;
  let status, turns;
  try {
    [status, { turns }] = await Promise.all(["status", "turns?newest=100"].map(async (route) => (await call("GET", route)).json()));
  } catch (error) {
    $("summary").textContent = `The server does not answer (${error.message}).`;
    return;
  }
  if (number < answered) return; // a later answer is on show already
  answered = number;
  const { batch, turns: counts } = status;
  paused = status.paused;
  $("summary").textContent = `Serving version ${status.policy_version} of ${status.model}`;
  $("pause").textContent = paused ? "Resume training" : "Pause training";
  Object.assign($("progress"), { max: batch.size, value: batch.ready });
  const due = paused ? ". Training is paused." : batch.ready && batch.due_in_s ? `, or in ${Math.ceil(batch.due_in_s)} s` : "";
  $("batch").textContent = `${batch.ready} of ${batch.size} turns for the next update${due}`;
  $("counts").textContent = ["received", "waiting", "judged", "trained"].map((state) => `${counts[state]} ${state}`).join(", ");
  const now = JSON.stringify([counts, status.updates, turns]);
  if (now === drawn) return; // or a selection would be lost every second
  drawn = now;
  const why = ([reason, count]) => make("li", `${count} skipped (${reason}): ${REASONS[reason] ?? "housekeeping, not conversation"}`);
  $("skipped").replaceChildren(...Object.entries(counts.skipped).map(why));
  $("updates").replaceChildren(...status.updates.reverse().map((update) => updateRow(update, status.policy_version)));
  $("turns").replaceChildren(...turns.reverse().map(turnRow));
}

$("chat").onsubmit = acting(async (form) => {
  const said = { role: "user", content: form.text.value };
  const shown = [make("p", said.content, "user"), make("p", "")];
  const into = conversation;
  $("messages").append(...shown);
  form.reset();
  try {
    await stream({ messages: [...into, said] }, shown[1]);
  } catch (error) {
    shown.forEach((element) => element.remove());
    form.text.value ||= said.content;
    throw error;
  }
  into.push(said, { role: "assistant", content: shown[1].textContent });
});
$("new").onclick = () => {
  conversation = [];
  $("messages").replaceChildren();
};
$("compare").onsubmit = acting((form) => {
  $("pair").hidden = false;
  const request = { messages: [{ role: "user", content: form.text.value }], seed: Date.now(), turn_type: "side" };
  return Promise.all(["base", "policy"].map((model) => ($(model).replaceChildren(), stream({ ...request, model }, $(model)))));
});
$("pause").onclick = acting(() => call("POST", paused ? "resume" : "pause"));
(async function poll() {
  await refresh();
  setTimeout(poll, 1000);
})();
