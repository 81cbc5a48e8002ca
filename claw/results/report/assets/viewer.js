// The episode viewer. Text from a run only ever enters the page as textContent.
const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("data").textContent);
const MAX_LISTED = 1000;
const MARK = /(<picture:[0-9a-f]{32}>)/;
let listed = [];
let frame = 0;

const SIGNALS = { advantage: "advantage", pull: "the teacher's pull" };
const chosenRun = () => runs[byId("run").selectedIndex];
// The most exact name comes last. An episode with an error has failed too.
const outcomesOf = (episode) => (episode.failure ? ["failed", "error"] : [episode.success ? "solved" : "failed"]);
const signed = (value) => (value > 0 ? "+" : "") + Number(value.toFixed(2));
const current = () => listed[byId("episode").selectedIndex];

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// Text with a picture in the place of each mark.
function withPictures(text) {
  const pictures = chosenRun().pictures;
  const piece = (part, index) => {
    if (index % 2 === 0) return part;
    return pictures[part] ? Object.assign(new Image(), { src: pictures[part], alt: "What the model saw" }) : "[a picture]";
  };
  return text.split(MARK).map(piece);
}

function chooseRun() {
  const steps = new Set(chosenRun().episodes.map((episode) => episode.step));
  byId("colour").replaceChildren(...chosenRun().signals.map((name) => new Option(SIGNALS[name], name)));
  byId("colour").parentNode.hidden = byId("legend").hidden = !chosenRun().signals.length;
  byId("key").textContent = chosenRun().key;
  byId("step").replaceChildren(new Option("all", ""), ...[...steps].map((step) => new Option(step)));
  filter();
}

function filter() {
  const run = chosenRun();
  const fits = (id, ...values) => ["", ...values.map(String)].includes(byId(id).value);
  const matching = run.episodes.filter((e) => fits("step", e.step) && fits("kind", e.kind) && fits("outcome", ...outcomesOf(e)));
  listed = matching.slice(-MAX_LISTED);
  const cut = matching.length > listed.length ? `, and the last ${MAX_LISTED} are listed` : "";
  const sampled = run.episodes.length < run.total
    ? ` This page holds an even sample of ${run.episodes.length} of the run's ${run.total}; episodes.jsonl has them all.`
    : "";
  byId("count").textContent = `${matching.length} episodes match${cut}.${sampled}`;
  byId("episode").replaceChildren(...listed.map((e) => new Option(`step ${e.step} · ${e.kind} · ${outcomesOf(e).at(-1)}`)));
  const coloured = listed.findLastIndex((e) => e.turns.some((turn) => turn.tokens.some((_, at) => colourOf(turn, at))));
  byId("episode").selectedIndex = coloured < 0 ? listed.length - 1 : coloured;
  show(0);
}

// What the method learned from at one token.
function signalsAt(turn, index) {
  const values = { advantage: turn.token_advantages[index] ?? turn.advantage, pull: turn.pull[index] };
  return turn.skipped ? [] : chosenRun().signals.map((name) => [name, values[name]]).filter(([, value]) => value != null);
}

const colourOf = (turn, index) => Object.fromEntries(signalsAt(turn, index))[byId("colour").value] ?? 0;

function replyOf(turn) {
  const reply = element("div", "reply", "");
  // The prefill stands before the sampled tokens, and the rest of a choice after them.
  const sampled = turn.tokens.join("");
  const at = turn.reply.lastIndexOf(sampled);
  reply.append(at < 0 ? "" : turn.reply.slice(0, at));
  turn.tokens.forEach((text, index) => {
    const value = colourOf(turn, index);
    const token = element("span", "token", text);
    token.style.backgroundColor = `rgba(${value > 0 ? "0, 114, 178" : "213, 94, 0"}, ${0.5 * Math.tanh(Math.abs(value))})`;
    token.title = [["log-prob", turn.logprobs[index]], ...signalsAt(turn, index)].map((pair) => pair.join(" ")).join(", ");
    reply.append(token);
  });
  reply.append(at < 0 ? "" : turn.reply.slice(at + sampled.length));
  return reply;
}

function turnItem(turn, index) {
  const shown = ["reward", "verdict", ...chosenRun().signals.filter((name) => name === "advantage")];
  const facts = shown.filter((key) => turn[key] !== null).map((key) => `${key} ${signed(turn[key])}`);
  if (turn.hint) facts.push(`hint: ${turn.hint}`);
  if (turn.skipped) facts.push(`not trained: ${turn.skipped}`);
  const item = element("li", index === frame ? "current" : "", "");
  const seen = element("div", "seen", "");
  seen.append(...withPictures(turn.seen));
  item.append(seen, replyOf(turn), element("div", "note", facts.join(" · ")));
  item.onclick = () => show(index);
  return item;
}

function show(wanted) {
  const turns = current()?.turns ?? [];
  frame = Math.max(0, Math.min(wanted, turns.length));
  const last = turns.at(-1);
  const [board, seen] = frame < turns.length ? [turns[frame].board, turns[frame].seen] : [last?.next_board, last?.next_state];
  byId("board").replaceChildren(...withPictures(seen?.match(MARK)?.[0] || board || seen || ""));
  byId("key").hidden = Boolean(seen?.match(MARK)) || !board;
  byId("position").textContent = `move ${frame} of ${turns.length}`;
  byId("back").disabled = frame === 0;
  byId("next").disabled = frame === turns.length;
  byId("failure").textContent = current()?.failure ? `${current().failure.cause}: ${current().failure.detail}` : "";
  byId("turns").replaceChildren(...turns.map(turnItem));
}

byId("run").replaceChildren(...runs.map((run) => new Option(run.name)));
byId("run").onchange = chooseRun;
for (const id of ["step", "kind", "outcome"]) byId(id).onchange = filter;
byId("episode").onchange = () => show(0);
byId("colour").onchange = () => show(frame);
byId("back").onclick = () => show(frame - 1);
byId("next").onclick = () => show(frame + 1);
chooseRun();
