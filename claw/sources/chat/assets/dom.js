// All text goes in as text nodes, so nothing that a user or a model wrote is read as markup.
export const $ = (id) => document.getElementById(id);

export function make(tag, content, className = "") {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...[content].flat().filter((part) => part != null));
  return element;
}

export function complain(message) {
  Object.assign($("problem"), { textContent: message, hidden: !message });
}

// Wraps an event's handler: its button is disabled meanwhile, and its error is shown.
export function acting(action) {
  return async (event) => {
    event.preventDefault();
    const pressed = event.submitter ?? event.currentTarget;
    pressed.disabled = true;
    complain("");
    await action(event.currentTarget).catch((error) => complain(error.message));
    pressed.disabled = false;
    dispatchEvent(new Event("acted"));
  };
}

export function button(label, action, name = label) {
  return Object.assign(make("button", label), { onclick: acting(action), title: name, ariaLabel: name });
}

// Returns a function that redraws the list when its items change. Rows never move under the pointer: a redraw waits
// until the mouse has left or its user has acted, and a touch just after one is ignored.
export function steadyList(list, row) {
  const SETTLE_MS = 400;
  let [drawn, drawnAt, hovered, touched, acted] = ["", 0, false, false, false];
  list.onpointerenter = (event) => (hovered = event.pointerType === "mouse");
  list.onpointerleave = () => (hovered = false);
  list.onpointerdown = (event) => (touched = event.pointerType !== "mouse");
  list.addEventListener("click", (event) => {
    if (touched && performance.now() - drawnAt < SETTLE_MS) event.stopPropagation();
    else acted ||= event.target.dataset.removes !== undefined;
  }, true);
  return (items) => {
    const now = JSON.stringify(items);
    if (now === drawn || (hovered && !acted)) return;
    [drawn, drawnAt, acted] = [now, performance.now(), false];
    list.replaceChildren(...items.map(row));
  };
}

// A button that takes its own row away.
export function removeButton(label, action, name) {
  const element = button(label, action, name);
  element.dataset.removes = "";
  return element;
}
