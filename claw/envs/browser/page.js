// Runs in each MiniWoB++ page, before its own scripts. It begins a task, lists what is shown, and finds where to click.
(() => {
  const ACTION_MS = 600; // of the page's time, which is enough for its menus and animations
  const NOT_THE_TASK = "#query, #reward-display, #sync-task-cover, #click-canvas, .ui-helper-hidden-accessible";
  const CONTROLS = "input, textarea, select, button";
  const BUTTON_TYPES = ["button", "submit", "reset", "image"];
  const LONGEST_LABEL = 30;
  const SPOTS = [[0.5, 0.5], [0.2, 0.2], [0.8, 0.2], [0.2, 0.8], [0.8, 0.8]]; // in an element's box
  const listening = new WeakSet();
  let listed = [];

  const listen = EventTarget.prototype.addEventListener;
  EventTarget.prototype.addEventListener = function (type, ...rest) {
    if (type === "click" && this instanceof Element && this !== document.body) listening.add(this);
    return listen.call(this, type, ...rest);
  };

  const tidy = (text) => (text ?? "").replace(/\s+/g, " ").trim();
  const takesClicks = (node) => listening.has(node) || Boolean(node.onclick) || node.matches("a, .ui-slider-handle");
  const isShown = (node) => node.checkVisibility({ visibilityProperty: true }) && !node.matches(NOT_THE_TASK);

  // A control's own label, or else the few words that stand alone with it in a row.
  function labelOf(control) {
    if (control.labels?.length) return control.labels[0];
    for (let row = control.parentElement; row?.querySelectorAll(CONTROLS).length === 1; row = row.parentElement) {
      const text = tidy(row.innerText);
      if (text) return text.length <= LONGEST_LABEL ? row : null;
    }
    return null;
  }

  function describeControl(node, label) {
    if (node.matches("button") || BUTTON_TYPES.includes(node.type)) {
      return { kind: "button", name: node.textContent || node.value || node.title };
    }
    const name = tidy(label?.innerText).replace(/:$/, "") || node.placeholder;
    if (node.type === "checkbox" || node.type === "radio") return { kind: node.type, name, state: node.checked && "checked" };
    return { kind: node.matches("textarea") ? "textarea" : "textbox", name, value: node.value };
  }

  function describeIcon(node) {
    const name = node.getAttribute("title") ?? node.getAttribute("alt") ?? node.getAttribute("fill") ?? node.getAttribute("class");
    return { kind: node instanceof SVGElement ? node.localName : "icon", name };
  }

  function listElements() {
    const fields = [...document.querySelectorAll("input, textarea")].filter(isShown);
    const labels = new Map(fields.map((field) => [field, labelOf(field)]));
    const labelling = new Set(labels.values());
    const found = [];

    function visit(node, isClickable, isLabel) {
      if (node instanceof Text) {
        const parent = node.parentElement;
        const state = parent.closest("[aria-expanded=true]") ? "open" : parent.getAttribute("fill");
        if (tidy(node.data) && !isLabel) found.push({ node: parent, kind: isClickable ? "link" : "text", name: node.data, state });
      } else if (!(node instanceof Element) || !isShown(node)) {
        return;
      } else if (node.matches("select")) {
        for (const option of node.options) found.push({ node: option, kind: "option", name: option.text, state: option.selected && "selected" });
      } else if (node.matches(CONTROLS)) {
        found.push({ node, ...describeControl(node, labels.get(node)) });
      } else if (!node.childElementCount && !tidy(node.textContent)) {
        if (takesClicks(node) || node instanceof SVGGeometryElement) found.push({ node, ...describeIcon(node) });
      } else {
        for (const child of node.childNodes) visit(child, isClickable || takesClicks(node), isLabel || labelling.has(node));
      }
    }

    visit(document.body, false, false);
    return found;
  }

  function look() {
    passTime(ACTION_MS);
    listed = listElements();
    const focused = document.activeElement;
    const elements = listed.map(({ node, kind, name, state, value }) => ({
      kind,
      name: tidy(name),
      state: state || (node === focused && kind === "button" ? "focused" : ""),
      value: value ?? null,
    }));
    const takesKeys = focused.matches("select, textarea, input:not([type=checkbox], [type=radio]), .ui-slider-handle");
    const instruction = tidy(document.getElementById("query").textContent);
    return { instruction, elements, takes_keys: takesKeys, done: WOB_DONE_GLOBAL, solved: WOB_RAW_REWARD_GLOBAL >= 1 };
  }

  // Gives a task a new frame that fills the tab. That costs half as much as a new page, and also leaves no state behind.
  async function load(html) {
    const frame = document.createElement("iframe");
    frame.style = "position: fixed; inset: 0; width: 100%; height: 100%; border: 0";
    document.body.replaceChildren(frame);
    const loaded = new Promise((resolve) => (frame.onload = resolve));
    frame.contentDocument.write(html);
    frame.contentDocument.close();
    await loaded;
  }

  function begin(seed) {
    window.focus();
    document.documentElement.style.overflow = "hidden"; // no scroll bars
    Math.seedrandom(seed);
    core.EPISODE_MAX_TIME = Number.MAX_SAFE_INTEGER;
    core.startEpisodeReal();
    return look();
  }

  // Scrolls to a listed element. Returns a point at which nothing covers it, if there is one.
  function locate(number) {
    const node = listed[number].node.closest("select") ?? listed[number].node;
    node.scrollIntoView({ block: "nearest", inline: "nearest" });
    const box = node.getClientRects()[0];
    const points = SPOTS.map(([across, down]) => [box.x + across * box.width, box.y + down * box.height]);
    return points.find((point) => node.contains(document.elementFromPoint(...point))) ?? points[0];
  }

  // The browser draws a list's options outside the page, where the mouse does not reach.
  function choose(number) {
    const option = listed[number].node;
    const list = option.closest("select");
    option.selected = !(list.multiple && option.selected);
    list.dispatchEvent(new Event("change", { bubbles: true }));
  }

  const selectText = () => document.activeElement.select?.();

  window.claw = { load, begin, look, locate, choose, selectText };
})();
