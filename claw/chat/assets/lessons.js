// The lessons: their panel, and the notice in the conversation that asked for one.
import { call } from "./api.js";
import { $, acting, button, make, steadyList } from "./dom.js";

const STATES = { prompt: "In the prompt", weights: "In the weights", replaced: "Replaced", no_room: "No room" };
let editing = null; // a lesson's id
let listed = null;

const isInUse = (lesson) => ["prompt", "weights"].includes(lesson.state);

export function lessonNotice(lesson, all, session) {
  const replaced = all.filter((one) => one.replaced_by === lesson.id).map((one) => ` It replaces “${one.text}”`);
  const said = {
    replaced: [`Lesson, since replaced: ${lesson.text}`],
    no_room: [make("b", "Not in use, since the list of lessons is full: "), `${lesson.text} Forget another to make room for it.`],
  }[lesson.state] ?? [make("b", "New lesson: "), lesson.text, ...replaced];
  const undo = button("Undo", () => call("POST", `lessons/${lesson.id}/undo`, { session_id: session }));
  return make("div", [make("span", said), isInUse(lesson) && undo], "bar notice");
}

function edit(id) {
  editing = id;
  showLessons(listed);
}

function editor(lesson) {
  const input = Object.assign(make("textarea"), { value: lesson.text, ariaLabel: "Lesson", maxLength: 300, required: true });
  const form = make("form", [input, make("div", [make("button", "Save"), button("Cancel", () => edit(null))], "bar")], "editor");
  form.onsubmit = acting(async () => {
    if (input.value !== lesson.text) await call("PUT", `lessons/${lesson.id}`, { text: input.value });
    editing = null;
  });
  input.onkeydown = (event) => event.key === "Escape" && edit(null);
  setTimeout(() => input.focus());
  return make("li", form);
}

function card(lesson) {
  if (lesson.id === editing) return editor(lesson);
  return make("li", [
    make("div", lesson.text),
    lesson.words !== lesson.text && make("div", `“${lesson.words}”`, "note"),
    make("div", [
      make("span", `${STATES[lesson.state]} · ${lesson.topic}`, lesson.state === "weights" ? "note good" : "note"),
      isInUse(lesson) ? button("Edit", () => edit(lesson.id)) : button("Bring back", () => call("POST", `lessons/${lesson.id}/restore`)),
      button("Forget", () => call("DELETE", `lessons/${lesson.id}`)),
    ], "bar"),
  ]);
}

const heading = () => make("li", make("h3", "Set aside"), "heading");
// One list holds both kinds, so that a double click cannot reach a row that moves up from the second.
const showCards = steadyList($("lessons"), (item) => item.id, (item) => (item.id ? card(item) : heading()));

export function showLessons(book) {
  listed = book;
  const { lessons, set_aside: aside } = book;
  // An editor is not drawn again when its lesson's state changes, which would lose what was typed.
  const inUse = lessons.map((lesson) => (lesson.id === editing ? { id: lesson.id, text: lesson.text } : lesson));
  if (!lessons.some((lesson) => lesson.id === editing)) editing = null;
  showCards(aside.length ? [...inUse, { id: 0 }, ...aside] : inUse);
}

$("teach").onsubmit = acting(async (form) => {
  await call("POST", "lessons", { text: form.text.value });
  form.reset();
});
