// Shared number formatters, badges, tables and sections.

import { encodeQuery, getRowLimit, getViewState } from "./address.js";
import { createElement, getElement, setChildren } from "./dom.js";

export const MISSING_VALUE = "–";

export const createMutedText = (text) => createElement("span", { class: "muted" }, text);
export const createBadge = (text, variant = "") => createElement("span", { class: `badge ${variant}` }, text);

// Escapes control characters and bidirectional overrides in `text`, which may come from a file.
export const escapeControlCharacters = (text) =>
  text.replace(/[\p{C}\p{Zl}\p{Zp}]/gu, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);

// Escapes `text` and inserts a <wbr> line break opportunity after each underscore and slash.
export const insertLineBreaks = (text) =>
  escapeControlCharacters(text)
    .split(/(?<=[_/])/)
    .flatMap((word) => [word, createElement("wbr")]);

const handleMissingValue = (format) => (value) => (value == null ? MISSING_VALUE : format(value));
const formatNumber = (value) => value.toFixed(value >= 100 || value === 0 ? 0 : value >= 10 ? 1 : 2);
const createUnitFormatter = (units) =>
  handleMissingValue((value) => {
    const [size, unit] = units.find(([threshold]) => value >= threshold) ?? units.at(-1);
    return `${size === 1 && unit === "B" ? Math.round(value) : formatNumber(value / size)} ${unit}`;
  });

export const formatCount = handleMissingValue((value) => value.toLocaleString("en-US"));
export const formatPercent = handleMissingValue((value) => `${(value * 100).toFixed(1)}%`);
export const formatRatio = handleMissingValue((value) => value.toFixed(2));
export const formatFactor = handleMissingValue((value) => `${value.toFixed(2)}×`);
export const formatDuration = createUnitFormatter([
  [3600, "h"],
  [1, "s"],
  [1e-3, "ms"],
  [1e-6, "µs"],
]);
export const formatFlops = createUnitFormatter([
  [1e12, "TFLOP/s"],
  [1e9, "GFLOP/s"],
]);
export const formatBytes = createUnitFormatter([
  [1e12, "TB"],
  [1e9, "GB"],
  [1e6, "MB"],
  [1e3, "kB"],
  [1, "B"],
]);

export const formatInterval = (seconds) => {
  const units = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
    [1, "s"],
  ];
  const [size, unit] = units.find(([threshold]) => seconds >= 2 * threshold) ?? units.at(-1);
  return `${Math.round(seconds / size)} ${unit}`;
};

export const formatAge = handleMissingValue((seconds) =>
  seconds < -60 ? `${formatInterval(-seconds)} ahead` : seconds < 2 ? "just now" : `${formatInterval(seconds)} ago`,
);

export const formatPlural = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
export const joinWithDots = (...parts) => escapeControlCharacters(parts.filter(Boolean).join(" · "));
export const renderInlineCode = (text) =>
  escapeControlCharacters(text)
    .split("`")
    .map((part, index) => (index % 2 ? createElement("code", {}, part) : part));
export const createRemark = (...text) => createElement("span", { class: "remark" }, text);
export const createVerdictBadge = (value, isSlow) => createBadge(formatFactor(value), isSlow ? "bad" : "plain");

export function createMeter(share) {
  if (share == null) return MISSING_VALUE;
  const bar = createElement("i", { style: { width: `${Math.min(share, 1) * 100}%` } });
  return createElement("span", { class: "meter" }, formatPercent(share), createElement("span", {}, bar));
}

// A column is {title, cell(row), style?, help?, sort?, needs?}. It is omitted if the field named by `needs` is empty
// in every row. The styles `minor` and `extra` hide a column in a narrow viewport.
export const createNumberColumn = (title, key, format, help) => ({
  title,
  style: "number",
  sort: key,
  help,
  cell: (row) => format(row[key]),
});
export const markMinor = (column) => ({ ...column, style: `${column.style ?? ""} minor` });
export const markOptional = (column) => ({ ...column, needs: column.sort });

function createSortButton(title, key) {
  const { sort = "share", order } = getViewState();
  const isAscending = key === sort ? order !== "asc" : key === "kernel";
  const changes = encodeQuery({ sort: key, order: isAscending ? "asc" : "desc" });
  return createElement("button", { type: "button", id: `sort-${key}`, "data-choose": changes }, title);
}

// `key(row)` returns a row's unique key. With `linked`, a click on a row follows its first link.
export function createTable(columns, rows, { key = () => null, sortable, linked, empty = "Nothing yet." } = {}) {
  if (!rows.length) return createElement("p", { class: "empty" }, empty);
  const visibleColumns = columns.filter(
    (column) => column && (!column.needs || rows.some((row) => (row[column.needs] ?? "") !== "")),
  );
  const { sort: sortKey = "share", order: direction } = getViewState();
  const createHeaderCell = ({ title, style, help, sort }) =>
    createElement(
      "th",
      {
        class: style,
        title: help,
        scope: "col",
        "data-key": title,
        "aria-sort": sortable && sort === sortKey ? (direction === "asc" ? "ascending" : "descending") : null,
      },
      sortable && sort ? createSortButton(title, sort) : title,
    );
  const createCell = (column, row) => {
    const content = column.cell(row);
    const isBlank = [MISSING_VALUE, ""].includes(content?.textContent || content);
    return createElement(
      "td",
      { class: `${column.style ?? ""}${isBlank ? " blank" : ""}`, "data-key": column.title },
      content,
    );
  };
  const createRow = (row) =>
    createElement(
      "tr",
      { class: linked && "link", "data-key": key(row) },
      visibleColumns.map((column) => createCell(column, row)),
    );
  return createElement(
    "table",
    {},
    createElement("thead", {}, createElement("tr", {}, visibleColumns.map(createHeaderCell))),
    createElement("tbody", {}, rows.map(createRow)),
  );
}

export const createPanel = (id, ...content) => createElement("div", { id, class: "panel" }, content);

// Renders `heading`, which is {title, note, aside}, above `content`. A falsy `heading` hides the section.
export function drawSection(name, heading, ...content) {
  const node = getElement(`${name}-section`);
  node.hidden = !heading;
  if (!heading) return setChildren(node);
  const title = createElement("h2", {}, heading.title, createElement("small", { id: `${name}-note` }, heading.note));
  setChildren(node, createElement("div", { class: "heading" }, title, heading.aside), content);
}

export const formatPartialCount = (shownCount, totalCount) =>
  shownCount < totalCount ? `${formatCount(shownCount)} of ${formatCount(totalCount)}` : "";

export const createShowMoreButton = (listName, shownCount, totalCount) =>
  shownCount < totalCount &&
  createElement(
    "button",
    {
      type: "button",
      class: "more",
      id: listName === "kernels" ? "more" : `more-${listName}`,
      "data-choose": encodeQuery({ [`more-${listName}`]: getRowLimit(listName) * 4 }),
    },
    "Show more",
  );
