// Charts: a device's time split, and the per-window history of a kernel or device.

import { createElement } from "./dom.js";
import { MISSING_VALUE, formatAge, formatDuration, formatFactor, formatPercent } from "./widgets.js";

const TIME_CATEGORY_LABELS = {
  compute: "compute",
  waiting: "kernels waiting for peers",
  communication: "exposed communication",
  host: "idle: waiting for the host",
  queued: "idle: next task queued",
  idle: "idle: cause unknown",
};

function computeTimeShares(device) {
  const { host = 0, queued = 0 } = device.idle_cause_seconds;
  const waiting = Math.min(device.waiting_seconds, device.compute_seconds);
  const seconds = {
    compute: device.compute_seconds - waiting,
    waiting,
    communication: device.communication_seconds,
    host,
    queued,
    idle: device.idle_seconds - host - queued,
  };
  const totalSeconds = device.compute_seconds + device.communication_seconds + device.idle_seconds;
  // The shares apply to a single step only if the steps cover the profiled time to within 10%.
  const stepSeconds =
    Math.abs(device.step_seconds / totalSeconds - 1) < 0.1 ? device.step_seconds / device.steps : null;
  return Object.keys(TIME_CATEGORY_LABELS)
    .map((name) => ({ name, share: seconds[name] / totalSeconds, step: stepSeconds }))
    .filter(({ share }) => share >= 0.0005);
}

const createLegend = (entries) =>
  createElement(
    "span",
    { class: "legend" },
    entries.map(([name, text]) => createElement("span", {}, createElement("i", { class: name }), text)),
  );

export function createTimeSplitLegend(devices) {
  const usedCategories = new Set(devices.flatMap(computeTimeShares).map(({ name }) => name));
  return createLegend(Object.entries(TIME_CATEGORY_LABELS).filter(([name]) => usedCategories.has(name)));
}

export function createTimeSplit(device) {
  const segments = computeTimeShares(device).map(({ name, share, step: stepSeconds }) =>
    createElement(
      "span",
      {
        class: name,
        "data-key": name,
        style: { width: `${share * 100}%` },
        title: `${TIME_CATEGORY_LABELS[name]}: ${formatPercent(share)}${stepSeconds ? `, about ${formatDuration(share * stepSeconds)} of a step` : ""}`,
      },
      createElement(
        "span",
        {},
        `${Math.round(share * 100)}%`,
        stepSeconds && createElement("i", {}, ` · ${formatDuration(share * stepSeconds)}`),
      ),
    ),
  );
  return segments.length ? createElement("div", { class: "split" }, segments) : MISSING_VALUE;
}

// The y axis spans at least half of the maximum value, so that noise does not look like a change.
export function createSparkline(values, isSlow, width = 96, height = 18) {
  const samples = values.map((value, index) => [index, value]).filter(([, value]) => value != null);
  if (!samples.length) return MISSING_VALUE;
  const latencies = samples.map(([, value]) => value);
  const [low, high] = [Math.min(...latencies), Math.max(...latencies)];
  const range = Math.max(high - low, high / 2) || 1;
  const points = samples.map(([index, value]) => [
    (index * width) / Math.max(values.length - 1, 1),
    height * (0.5 - (value - (low + high) / 2) / range),
  ]);
  const label = `mean latency from ${formatDuration(latencies[0])} to ${formatDuration(latencies.at(-1))}`;
  return createElement(
    "span",
    { title: label },
    createElement(
      "svg",
      { class: isSlow ? "trend slow" : "trend", width, height, role: "img", "aria-label": label },
      createElement("path", { d: `M${points.join("L")}` }),
      createElement("path", { class: "tip", d: `M${points.at(-1)}h0` }),
    ),
  );
}

// Each item of `lines` is {name, text, value(window)}. `windows` are evenly spaced, because they arrive in bursts.
function createLineChart(windows, lines, format, now) {
  const visibleLines = lines.filter(({ value }) => windows.some((window) => value(window) != null));
  const values = windows.flatMap((window) => visibleLines.map(({ value }) => value(window) ?? []).flat());
  if (!values.length) return null;
  const [minimum, maximum] = [Math.min(...values), Math.max(...values)];
  const margin = Math.max((maximum - minimum) * 0.1, (maximum * 0.3 - (maximum - minimum)) / 2) || 1;
  const [low, high] = [Math.max(minimum - margin, 0), maximum + margin];
  const formatPoint = (value, index) => `${index + 0.5},${(high - value) / (high - low)}`;
  const createPaths = ({ name, value }) => {
    const points = windows.map((window, index) => value(window) != null && formatPoint(value(window), index));
    const line = points.map((point, index) => (point ? `${points[index - 1] ? "L" : "M"}${point}` : "")).join("");
    const dots = points
      .filter(Boolean)
      .map((point) => `M${point}h0`)
      .join("");
    return [
      createElement("path", { class: `line ${name}`, d: line }),
      createElement("path", { class: `dots ${name}`, d: dots }),
    ];
  };
  const formatTooltip = (window) =>
    [
      new Date(window.timestamp * 1000).toLocaleString(),
      ...visibleLines.map(({ text, value }) => `${text}: ${format(value(window))}`),
    ].join("\n");
  const columns = windows.map((window, x) =>
    createElement("rect", { x, y: 0, width: 1, height: 1 }, createElement("title", {}, formatTooltip(window))),
  );
  const createAxisLabels = (side, ...texts) =>
    createElement(
      "div",
      { class: side },
      texts.map((text) => createElement("span", {}, text)),
    );
  const [oldestAge, newestAge] = [windows[0], windows.at(-1)].map(({ timestamp }) => formatAge(now - timestamp));
  return createElement(
    "div",
    { class: "chart" },
    createAxisLabels("heights", ...[high, (high + low) / 2, low].map(format)),
    createElement(
      "svg",
      {
        viewBox: `0 0 ${windows.length} 1`,
        preserveAspectRatio: "none",
        role: "img",
        "aria-label": formatTooltip(windows.at(-1)),
      },
      columns,
      [...visibleLines.slice(1), visibleLines[0]].map(createPaths),
    ),
    createAxisLabels("dates", oldestAge, createLegend(visibleLines.map(({ name, text }) => [name, text])), newestAge),
  );
}

// The baseline and reference lines are the expected latency for each window's shapes, so they vary with the shape mix.
export function createKernelHistoryChart(windows, now) {
  const createExpectedGetter = (key) => (window) =>
    window[key] && window.avg_seconds ? window.avg_seconds / window[key] : null;
  return createLineChart(
    windows,
    [
      { name: "measured", text: "mean call", value: (window) => window.avg_seconds },
      { name: "baseline", text: "baseline", value: createExpectedGetter("slowdown_ratio") },
      { name: "reference", text: "reference", value: createExpectedGetter("drift_ratio") },
    ],
    formatDuration,
    now,
  );
}

export function createDeviceHistoryChart(windows, now) {
  return createLineChart(
    windows,
    [
      { name: "baseline", text: "vs baseline", value: (window) => window.slowdown_ratio },
      { name: "reference", text: "vs reference", value: (window) => window.drift_ratio },
    ],
    formatFactor,
    now,
  );
}
