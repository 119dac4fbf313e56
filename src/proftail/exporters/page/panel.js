// Renders the detail panel of one kernel.

import { buildHash } from "./address.js";
import { createKernelHistoryChart } from "./charts.js";
import { createElement, getElement, setChildren } from "./dom.js";
import { ROLE_LABELS, STATISTIC_COLUMNS, createCompareHint, formatBound } from "./lists.js";
import { createFindingDetails } from "./overview.js";
import {
  MISSING_VALUE,
  createMeter,
  createMutedText,
  createNumberColumn,
  createPanel,
  createTable,
  escapeControlCharacters,
  formatAge,
  formatBytes,
  formatCount,
  formatDuration,
  formatFactor,
  formatPercent,
  formatPlural,
  formatRatio,
  insertLineBreaks,
  joinWithDots,
  markMinor,
  markOptional,
} from "./widgets.js";

export function drawMessage(title, text) {
  setChildren(getElement("detail-title"), title);
  setChildren(getElement("detail-body"), createMutedText(text));
}

export function drawKernel(detail, { time, findings, past_findings }) {
  if (detail.error) return drawMessage("Kernel not found", detail.error);
  const { kernel, device, history, raw_names } = detail;
  const deviceRow = detail.devices.find((row) => row.devices[0] === device);
  const kernelFindings = [...findings, ...past_findings].filter(
    (finding) =>
      finding.kernel_id === kernel.id && finding.workload === kernel.workload && finding.devices.includes(device),
  );
  const renderFinding = (finding) =>
    createElement(
      "div",
      { class: "panel notice" },
      createElement("strong", {}, escapeControlCharacters(finding.text)),
      createFindingDetails(finding),
      createCompareHint(finding),
    );
  const renderDeviceName = ({ devices: [name] }) =>
    createElement(
      "a",
      { href: buildHash({ on: name }), id: `on-${name}`, "aria-current": name === device || null },
      `Device ${name}`,
    );
  const chart = history.length > 1 && createKernelHistoryChart(history, time);

  setChildren(getElement("detail-title"), insertLineBreaks(kernel.kernel));
  setChildren(
    getElement("detail-body"),
    createElement(
      "p",
      { class: "muted" },
      joinWithDots(`Device ${device}`, kernel.workload, kernel.op_type, kernel.task_type, ROLE_LABELS[kernel.role]),
    ),
    createStaleBanner(deviceRow, time),
    kernelFindings.map(renderFinding),
    createStatisticTiles(deviceRow),
    chart &&
      createSubsection(
        "History",
        `its last ${formatPlural(history.length, "window")}, against what the same shapes used to take`,
        chart,
      ),
    deviceRow.window_calls > 0 && createShapesSection(detail),
    createSubsection(
      "Devices",
      "",
      createTable([{ title: "Device", cell: renderDeviceName }, ...STATISTIC_COLUMNS], detail.devices, {
        key: (row) => row.devices[0],
      }),
    ),
    deviceRow.window_calls > 0 && createCountersSection(detail),
    raw_names.length > 0 &&
      createSubsection(
        "Names in the profile",
        "",
        createElement(
          "div",
          { class: "empty code" },
          raw_names.map((name) => createElement("div", {}, escapeControlCharacters(name))),
        ),
      ),
  );
}

const createSubsection = (title, note, content) =>
  createElement(
    "div",
    { "data-key": title },
    createElement("h3", {}, title, createElement("small", {}, note)),
    createPanel(`detail-${title.split(" ")[0].toLowerCase()}`, content),
  );

function createStaleBanner({ stale, window_calls, last_kernel_timestamp: timestamp }, time) {
  const text = window_calls
    ? `Calls, Avg and Max cover all calls. The other figures are from its last window${timestamp ? `, ${formatAge(time - timestamp)}` : ""}.`
    : "Shapes, quantiles and counters are kept only for the device's latest window, so these are its totals. proftail report has the rest.";
  return stale && createElement("p", { id: "detail-age", class: "banner warn" }, `It has not run lately. ${text}`);
}

function createStatisticTiles(deviceRow) {
  const statistics = {
    Calls: formatCount(deviceRow.calls),
    "Total time": formatDuration(deviceRow.seconds),
    Avg: formatDuration(deviceRow.avg_seconds),
    p50: formatDuration(deviceRow.p50_seconds),
    p99: formatDuration(deviceRow.p99_seconds),
    Max: formatDuration(deviceRow.max_seconds),
    ...(deviceRow.latency_of === "total" &&
      deviceRow.window_calls < deviceRow.calls && {
        "Avg, last window": formatDuration(deviceRow.window_avg_seconds),
        "p99, last window": formatDuration(deviceRow.window_p99_seconds),
      }),
    "vs baseline": formatFactor(deviceRow.slowdown_ratio),
    Drift: formatFactor(deviceRow.drift_ratio),
    "Cube utilization": formatPercent(deviceRow.cube_utilization),
    "Memory bound": formatRatio(deviceRow.memory_bound),
    "Bound by": formatBound(deviceRow),
  };
  return createElement(
    "div",
    { class: "tiles", "data-key": "tiles" },
    Object.entries(statistics).map(
      ([title, value]) =>
        value !== MISSING_VALUE &&
        createElement(
          "div",
          { class: "panel", "data-key": title },
          createMutedText(title),
          createElement("b", {}, value),
        ),
    ),
  );
}

function createShapesSection({ signatures, signature_count }) {
  const createTensorRenderer = (key) => (row) =>
    createElement("span", { class: "code" }, row[key].map(escapeControlCharacters).join(" ") || MISSING_VALUE);
  const hasNoShapes = signatures.every((row) => !row.inputs.length && !row.outputs.length);
  return createSubsection(
    "Shapes",
    hasNoShapes
      ? "none recorded: profile at level 1"
      : `${signatures.length} of ${formatCount(signature_count)}, in the window`,
    createTable(
      [
        { title: "Inputs", style: "wrap", cell: createTensorRenderer("inputs") },
        { title: "Outputs", style: "wrap short", cell: createTensorRenderer("outputs") },
        markMinor(createNumberColumn("Blocks", "blocks", formatCount)),
        createNumberColumn("Calls", "calls", formatCount),
        createNumberColumn(
          "Typical",
          "typical_seconds",
          formatDuration,
          "The mean without the slowest and fastest tenth",
        ),
        markOptional(createNumberColumn("Baseline", "baseline_seconds", formatDuration)),
        markOptional(createNumberColumn("vs baseline", "slowdown_ratio", formatFactor)),
        markOptional(createNumberColumn("Reference", "reference_seconds", formatDuration)),
      ],
      signatures,
      { key: (row) => row.signature, empty: "Too cheap for its shapes to be kept." },
    ),
  );
}

function createCountersSection({ counters: rows }) {
  const renderCounter = ({ family, core, name, value }) =>
    createElement(
      "div",
      {},
      createElement(
        "span",
        {},
        family === "pipe" ? name : `${name} ${family}`.replaceAll("_", " "),
        " ",
        createMutedText(core),
      ),
      family === "bandwidth" ? `${formatBytes(value)}/s` : createMeter(value),
    );
  return createSubsection(
    "Counters",
    "in the window",
    rows.length
      ? createElement("div", { class: "counters" }, rows.map(renderCounter))
      : createElement("p", { class: "empty" }, "None recorded. Profile at level 1 with the PipeUtilization counters."),
  );
}
