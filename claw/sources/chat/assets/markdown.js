// The Markdown that models write, as elements. HTML stays text, and pictures are never loaded.
import { make } from "./dom.js";

const INLINE = /`([^`\n]+)`|\*\*(\S[^\n]{0,500}?)\*\*|(?<![\w*])\*([^\s*][^*\n]{0,500}?)(?<!\s)\*(?!\w)|\[([^\]\n]{1,300})\]\((https?:\/\/[^\s)]+)\)|(https?:\/\/[^\s<>]*[^\s<>.,;:!?)"'])/g;
const FENCE = /^\s*```/;
const HEADING = /^#{1,6}\s+/;
const ITEM = /^(\s*)(?:[-*+•]|(\d{1,9})[.)])\s+/;
const QUOTE = /^>\s?/;
const ROW = /^\s*\|/;
const RULE = /^\s*([-*_])\1{2,}\s*$/;

export function markdown(text) {
  const [lines, blocks] = [text.split("\n"), []];
  let at = 0;
  const take = (belongs) => {
    const from = at;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(from, at);
  };
  while (at < lines.length) {
    const line = lines[at];
    if (!line.trim()) at++;
    else if (FENCE.test(line)) {
      at++;
      blocks.push(make("pre", make("code", take((one) => !FENCE.test(one)).join("\n"))));
      at++;
    } else if (HEADING.test(line)) blocks.push(make("h4", inline(lines[at++].replace(HEADING, ""))));
    else if (RULE.test(line) && ++at) blocks.push(make("hr"));
    else if (ITEM.test(line)) blocks.push(list(take((one) => ITEM.test(one))));
    else if (ROW.test(line)) blocks.push(table(take((one) => ROW.test(one))));
    else if (QUOTE.test(line)) blocks.push(make("blockquote", paragraph(take((one) => QUOTE.test(one)).map((one) => one.replace(QUOTE, "")))));
    else blocks.push(paragraph(take((one) => one.trim() && ![FENCE, HEADING, RULE, ITEM, ROW, QUOTE].some((start) => start.test(one)))));
  }
  return blocks;
}

function paragraph(lines) {
  return make("p", inline(lines.join("\n")));
}

function list(lines) {
  const open = []; // the lists that hold the present item, outermost first
  for (const line of lines) {
    const [mark, { length: indent }, number] = ITEM.exec(line);
    while (open.length > 1 && indent < open.at(-1).indent) open.pop();
    if (!open.length || indent > open.at(-1).indent) {
      const element = make(number ? "ol" : "ul");
      open.at(-1)?.element.lastChild.append(element);
      open.push({ element, indent });
    }
    const item = make("li", inline(line.slice(mark.length)));
    if (number) item.value = number;
    open.at(-1).element.append(item);
  }
  return open[0].element;
}

function table(lines) {
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split("|");
  const row = (line, index) => make("tr", cells(line).map((cell) => make(index ? "td" : "th", inline(cell.trim()))));
  return make("table", lines.filter((line) => !/^[\s|:-]+$/.test(line)).map(row));
}

function inline(text) {
  const parts = [];
  let end = 0;
  for (const found of text.matchAll(INLINE)) {
    const [whole, code, bold, italic, label, target, address] = found;
    parts.push(text.slice(end, found.index));
    if (code) parts.push(make("code", code));
    else if (bold || italic) parts.push(make(bold ? "strong" : "em", inline(bold ?? italic)));
    else parts.push(Object.assign(make("a", label ?? address), { href: target ?? address, title: target ?? "", target: "_blank", rel: "noreferrer" }));
    end = found.index + whole.length;
  }
  return [...parts, text.slice(end)];
}
