// Renders the lists that the search and scope filters apply to: kernels, collectives and benchmark results.

import { buildHash, buildKernelParameters, encodeQuery, getViewState } from "./address.js";
import { createDeviceHistoryChart, createSparkline } from "./charts.js";
import { createElement, getElement, setChildren } from "./dom.js";
import { hasMultipleWorkloads } from "./overview.js";
import {
  MISSING_VALUE,
  createBadge,
  createMeter,
  createMutedText,
  createNumberColumn,
  createPanel,
  createRemark,
  createShowMoreButton,
  createTable,
  createVerdictBadge,
  drawSection,
  escapeControlCharacters,
  formatAge,
  formatBytes,
  formatCount,
  formatDuration,
  formatFactor,
  formatFlops,
  formatInterval,
  formatPartialCount,
  formatPercent,
  formatPlural,
  insertLineBreaks,
  joinWithDots,
  markMinor,
  markOptional,
} from "./widgets.js";

const LIST_RENDERERS = {
  kernels: drawKernels,
  collectives: drawCollectives,
  ttk: drawTtk,
  catlass: drawCatlass,
  pypto: drawPypto,
};

// `responses` maps each list name to its API response, which is undefined if the current query has none yet.
export function drawLists(status, responses) {
  const { workload, device, search } = getViewState();
  const hasRows = Object.keys(LIST_RENDERERS).some((name) => responses[name]?.count);
  const error = Object.keys(LIST_RENDERERS)
    .map((name) => responses[name]?.error)
    .find(Boolean);
  const isFiltered = Boolean(workload || device || search);
  getElement("filters").hidden = !hasRows && !isFiltered && !error;
  getElement("no-match").hidden = !error && (hasRows || !isFiltered);
  const emptyMessage = search ? `Nothing matches “${search}”.` : "Nothing has run here.";
  setChildren(
    getElement("no-match"),
    error ?? (responses.kernels ? emptyMessage : "No answer from the daemon for this choice."),
  );
  drawScope(status);
  drawHistory(responses.history?.history ?? [], status);
  for (const [name, draw] of Object.entries(LIST_RENDERERS)) {
    if (responses[name]?.count) draw(responses[name], status, hasMultipleWorkloads(status));
    else drawSection(name, null);
  }
}

function drawScope(status) {
  const { workload, device } = getViewState();
  const showWorkload = hasMultipleWorkloads(status);
  const options = new Map([["", "All devices"]]);
  for (const row of [...status.devices, ...status.runs]) {
    const prefix = showWorkload ? `${escapeControlCharacters(row.workload)}: ` : "";
    if (showWorkload) options.set(encodeQuery({ workload: row.workload }), `${prefix}all devices`);
    if (row.device)
      options.set(encodeQuery({ workload: row.workload, device: row.device }), `${prefix}device ${row.device}`);
  }
  const selectedValue = encodeQuery({ workload, device });
  if (!options.has(selectedValue)) options.set(selectedValue, joinWithDots(workload, device && `device ${device}`));
  setChildren(
    getElement("scope"),
    [...options].map(([value, text]) => createElement("option", { value, "data-key": value }, text)),
  );
  if (getElement("scope").value !== selectedValue) getElement("scope").value = selectedValue;
  getElement("scope").hidden = options.size < 2;
}

function drawHistory(windows, { time, findings, past_findings }) {
  const { workload, device } = getViewState();
  const chart = windows.length > 1 && createDeviceHistoryChart(windows, time);
  const deviceFindings = [...findings, ...past_findings].filter(
    (finding) => !finding.kernel_id && finding.workload === workload && finding.device === device,
  );
  const content = [chart, deviceFindings.map(createCompareHint)].flat().filter(Boolean);
  const note = chart && `kernel time in its last ${windows.length} windows`;
  drawSection("history", content.length && { title: `Device ${device}`, note }, createPanel("history", content));
}

export const createCompareHint = ({ compare }) =>
  compare &&
  createElement(
    "p",
    { class: "empty" },
    "Against the last good run: ",
    createElement("code", {}, escapeControlCharacters(compare)),
  );

export function formatBound({ bound: unit, bound_level: level }) {
  return !unit ? MISSING_VALUE : level === "at" ? unit : level === "near" ? `near ${unit}` : "no unit";
}

const renderMean = (row) =>
  row.latency_of === "window"
    ? formatDuration(row.avg_seconds)
    : createElement("span", { class: "muted", title: "Of all calls" }, formatDuration(row.avg_seconds));

const renderP99 = (row) =>
  row.p99_seconds != null || row.window_p99_seconds == null
    ? formatDuration(row.p99_seconds)
    : createElement(
        "span",
        { class: "muted", title: `Of the last ${formatPlural(row.window_calls, "call")} only` },
        formatDuration(row.window_p99_seconds),
      );

export const STATISTIC_COLUMNS = [
  createNumberColumn("Calls", "calls", formatCount, "All so far"),
  createNumberColumn("Total time", "seconds", formatDuration, "All so far"),
  {
    title: "Avg",
    style: "number",
    sort: "avg_seconds",
    help: "In the latest window while it runs, and otherwise of all calls",
    cell: renderMean,
  },
  markMinor({
    ...createNumberColumn("p99", "p99_seconds", formatDuration, "In the latest window, on the slowest device"),
    cell: renderP99,
  }),
  {
    title: "Trend",
    style: "minor",
    help: "Mean latency, slot by slot",
    cell: (row) => createSparkline(row.trend, row.slow_devices.length),
  },
  {
    title: "vs baseline",
    style: "number",
    sort: "slowdown_ratio",
    needs: "slowdown_ratio",
    help: "Time over the baseline for the same shapes",
    cell: (row) => createVerdictBadge(row.slowdown_ratio, row.slow_devices.length),
  },
  {
    title: "Drift",
    style: "number",
    sort: "drift_ratio",
    needs: "drift_ratio",
    help: "Time over the reference, which does not adapt",
    cell: (row) => createVerdictBadge(row.drift_ratio, row.drifted_devices.length),
  },
  {
    title: "Bound by",
    style: "minor",
    needs: "bound",
    help: "The unit that is at or near its limit",
    cell: (row) => (row.bound_level === "far" ? createMutedText(formatBound(row)) : formatBound(row)),
  },
];

export const ROLE_LABELS = {
  waiting: "waits for peers",
  varying: "work varies with values",
  expert: "work varies with routing",
};

function drawKernels({ kernels, count: totalCount, share_of }, { time, window_seconds }, showWorkload) {
  const { device } = getViewState();
  const newestTimestamp = Math.max(...kernels.map((row) => row.last_kernel_timestamp ?? 0));
  const allStale = kernels.every((row) => row.stale);
  const isDuplicateName = new Map();
  for (const { workload, kernel } of kernels)
    isDuplicateName.set(`${workload} ${kernel}`, isDuplicateName.has(`${workload} ${kernel}`));
  const formatStaleness = (row) => {
    if (!row.window_calls) return "not in the latest window";
    return (
      row.stale && !allStale && row.last_kernel_timestamp && `data from ${formatAge(time - row.last_kernel_timestamp)}`
    );
  };
  const renderName = (row) => [
    createElement(
      "a",
      { href: buildHash(buildKernelParameters(row.workload, row.id, device)), id: `kernel-${row.id}-${row.workload}` },
      insertLineBreaks(row.kernel),
    ),
    createRemark(
      joinWithDots(
        showWorkload && row.workload,
        ...(isDuplicateName.get(`${row.workload} ${row.kernel}`) ? [row.op_type, row.task_type] : []),
        ROLE_LABELS[row.role],
        formatStaleness(row),
      ),
    ),
  ];
  const windowText = `the latest ${formatInterval(window_seconds)} of data`;
  const coverageText =
    share_of === "total"
      ? `share and Avg cover all time so far, and p99 ${windowText}${newestTimestamp ? `, from ${formatAge(time - newestTimestamp)}` : ""}`
      : `share and latency cover ${windowText}`;
  drawSection(
    "kernels",
    { title: "Kernels", note: `${kernels.length} of ${formatCount(totalCount)}; ${coverageText}` },
    createPanel(
      "kernels",
      createTable(
        [
          { title: "Kernel", style: "wrap", sort: "kernel", cell: renderName },
          {
            title: "Task type",
            style: "extra",
            cell: (row) => createMutedText(escapeControlCharacters(row.task_type)),
          },
          createNumberColumn("Share", "share", createMeter, "Of kernel time"),
          ...STATISTIC_COLUMNS,
        ],
        kernels,
        { key: (row) => `${row.id} ${row.workload}`, sortable: true, linked: true },
      ),
    ),
    createShowMoreButton("kernels", kernels.length, totalCount),
  );
}

function drawResultList(name, title, note, { rows, count: totalCount, left_out: omittedCount }, columns, key) {
  const budgetNote =
    omittedCount && `${formatCount(omittedCount)} more are past the series budget, and only in proftail report`;
  const heading = {
    title,
    note: [formatPartialCount(rows.length, totalCount), note, budgetNote].filter(Boolean).join("; "),
  };
  drawSection(
    name,
    heading,
    createPanel(name, createTable(columns, rows, { key })),
    createShowMoreButton(name, rows.length, totalCount),
  );
}

const createNameColumn = (title, getName, getDetails) => ({
  title,
  style: "wrap",
  cell: (row) => [
    createElement("span", {}, insertLineBreaks(getName(row))),
    createRemark(joinWithDots(...getDetails(row))),
  ],
});

const createFileColumn = ({ time }, help) => ({
  title: "File",
  style: "wrap short minor",
  needs: "path",
  help,
  cell: ({ path, timestamp }) =>
    path
      ? [
          createElement("span", { title: escapeControlCharacters(path) }, insertLineBreaks(path.split("/").at(-1))),
          createElement(
            "span",
            { class: "remark", title: new Date(timestamp * 1000).toLocaleString() },
            formatAge(time - timestamp),
          ),
        ]
      : MISSING_VALUE,
});

function drawCollectives(response, _status, showWorkload) {
  drawResultList(
    "collectives",
    "Collectives",
    "all so far, with the waiting for other ranks",
    response,
    [
      createNameColumn(
        "Collective",
        (row) => row.op,
        (row) => [showWorkload && row.workload],
      ),
      {
        title: "Group",
        style: "wrap short",
        needs: "group",
        cell: (row) => insertLineBreaks(joinWithDots(row.name, row.group)),
      },
      markMinor({ title: "Devices", style: "number", cell: (row) => formatCount(row.devices.length) }),
      createNumberColumn("Share", "share", createMeter, "Of profiled time, whether compute overlaps it or not"),
      createNumberColumn("Calls", "calls", formatCount),
      createNumberColumn("Total time", "seconds", formatDuration),
      { title: "Avg", style: "number", cell: (row) => formatDuration(row.calls ? row.seconds / row.calls : null) },
      markOptional(createNumberColumn("Payload", "bytes", formatBytes)),
    ],
    (row) => `${row.workload} ${row.op} ${row.group}`,
  );
}

function drawTtk(response, status, showWorkload) {
  const getTimedModes = (row) => row.modes.filter((mode) => mode.seconds != null);
  const createModeColumn = (name) => ({
    title: escapeControlCharacters(name),
    style: "number",
    cell: (row) => {
      const mode = getTimedModes(row).find((entry) => entry.mode === name);
      if (!mode) return MISSING_VALUE;
      const isBest =
        getTimedModes(row).length > 1 && getTimedModes(row).every((other) => mode.seconds <= other.seconds);
      const title = [
        `host: ${formatDuration(mode.host_seconds)}`,
        ...mode.kernels.map(
          (entry) => `${escapeControlCharacters(entry.kernel)}: ${formatDuration(entry.avg_seconds)}`,
        ),
      ];
      return createElement(
        "span",
        { title: title.join("\n") },
        createBadge(formatDuration(mode.seconds), isBest ? "good" : "plain"),
      );
    },
  });
  const formatPrecision = (row) => {
    const ratios = row.modes.flatMap((mode) => mode.precision_ratio ?? []);
    return ratios.length ? `${Math.floor(Math.min(...ratios) * 1e5 + 1e-6) / 1e3}%` : MISSING_VALUE; // Never rounded up to 100.
  };
  const sumCompileSeconds = (row) => row.modes.reduce((sum, mode) => sum + mode.compile_seconds, 0);
  const modes = [...new Set(response.rows.flatMap(getTimedModes).map(({ mode }) => mode))].sort();
  const statusVariants = { PASS: "good", COMPILE_ONLY: "", SUPPRESSED: "", UNKNOWN: "warn" };
  drawResultList(
    "ttk",
    "TTK cases",
    "device time of one iteration in each mode; the fastest is marked",
    response,
    [
      createNameColumn(
        "Case",
        (row) => row.case,
        (row) => [row.op, row.soc, showWorkload && row.workload],
      ),
      {
        title: "Status",
        cell: (row) => createBadge(escapeControlCharacters(row.status), statusVariants[row.status] ?? "bad"),
      },
      { title: "Precision", style: "number", help: "Of the worst output in any mode", cell: formatPrecision },
      ...modes.map(createModeColumn),
      response.rows.some(sumCompileSeconds) && {
        title: "Compile",
        style: "number",
        help: "In all modes",
        cell: (row) => formatDuration(sumCompileSeconds(row) || null),
      },
      createFileColumn(status, "The newest file that has the case"),
    ],
    (row) => `${row.workload} ${row.op} ${row.case}`,
  );
}

function drawCatlass(response, status, showWorkload) {
  const listProblemDetails = (row) => [
    row.a,
    row.b,
    row.c,
    row.extra,
    row.device && `device ${row.device}`,
    showWorkload && row.workload,
  ];
  const formatTileShapes = (tiling) =>
    joinWithDots(
      tiling.l1_tile_shape && `L1 ${tiling.l1_tile_shape}`,
      tiling.l0_tile_shape && `L0 ${tiling.l0_tile_shape}`,
      tiling.swizzle,
    ) || escapeControlCharacters(tiling.description);
  const renderTilings = ({ tilings: [best, ...others] }) =>
    best
      ? [
          createElement("span", { title: escapeControlCharacters(best.description) }, formatTileShapes(best)),
          createRemark(escapeControlCharacters(best.kind)),
          others.length > 0 &&
            createElement(
              "details",
              {},
              createElement("summary", {}, `the next ${others.length}`),
              others.map((tiling) =>
                createElement(
                  "div",
                  { title: escapeControlCharacters(tiling.description) },
                  `${formatDuration(tiling.seconds)} · ${joinWithDots(formatTileShapes(tiling), tiling.kind)}`,
                ),
              ),
            ),
        ]
      : MISSING_VALUE;
  const createBestColumn = (title, format, help) => ({
    title,
    style: "number",
    help,
    cell: (row) => (row.tilings.length ? format(row.tilings[0], row) : MISSING_VALUE),
  });
  drawResultList(
    "catlass",
    "CATLASS tilings",
    "one cold-cache launch of each candidate",
    response,
    [
      createNameColumn("Problem", (row) => `${row.operation} ${row.m}×${row.n}×${row.k}`, listProblemDetails),
      { title: "Best tiling", style: "wrap", cell: renderTilings },
      createBestColumn("Time", (tiling) => formatDuration(tiling.seconds)),
      createBestColumn("Rate", (tiling) => formatFlops(tiling.flops_per_second)),
      createBestColumn(
        "Median / best",
        (tiling, row) => formatFactor(row.median_seconds && row.median_seconds / tiling.seconds),
        "The median candidate's time over the best",
      ),
      {
        title: "Tried",
        style: "number",
        cell: (row) => `${formatCount(row.candidates)}${row.failed ? ` (${formatCount(row.failed)} failed)` : ""}`,
      },
      createFileColumn(status, "The file that has the best tiling"),
    ],
    (row) => joinWithDots(row.operation, row.m, row.n, row.k, ...listProblemDetails(row)),
  );
}

function drawPypto(response, status, showWorkload) {
  const listProgramDetails = (row) => [
    row.program || "unnamed",
    row.program_id,
    row.simulated && "simulated",
    showWorkload && row.workload,
  ];
  drawResultList(
    "pypto",
    "PyPTO labels",
    "core time, summed over parallel cores",
    response,
    [
      createNameColumn(
        "Label",
        (row) => row.label,
        (row) => [row.functions.length > 1 && formatPlural(row.functions.length, "function")],
      ),
      {
        title: "Program",
        style: "wrap short",
        cell: (row) => insertLineBreaks(joinWithDots(...listProgramDetails(row))),
      },
      { title: "Core", cell: (row) => escapeControlCharacters(row.core_type) },
      createNumberColumn("Share", "share", createMeter, "Of its program's core time"),
      createNumberColumn("Tasks", "calls", formatCount),
      createNumberColumn("Total time", "seconds", formatDuration),
      {
        title: "Avg",
        style: "number",
        cell: (row) => formatDuration(row.calls && row.seconds !== null ? row.seconds / row.calls : null),
      },
      markMinor(createNumberColumn("Span", "span_seconds", formatDuration, "Of the program's last launch")),
      markMinor(createNumberColumn("Cores busy", "core_utilization", formatPercent, "In the program's last launch")),
      createFileColumn(status, "The directory of the program's last launch"),
    ],
    (row) => joinWithDots(row.label, row.core_type, ...listProgramDetails(row)),
  );
}
