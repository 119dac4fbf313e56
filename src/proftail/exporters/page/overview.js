// Renders the /api/v1/status response: findings, advice, devices, profiling windows and runs.

import { buildHash, buildKernelParameters, encodeQuery, getRowLimit } from "./address.js";
import { createTimeSplit, createTimeSplitLegend } from "./charts.js";
import { createElement, getElement, setChildren } from "./dom.js";
import {
  MISSING_VALUE,
  createBadge,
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
  formatInterval,
  formatPartialCount,
  formatPercent,
  formatPlural,
  insertLineBreaks,
  joinWithDots,
  markMinor,
  renderInlineCode,
} from "./widgets.js";

const MIN_DISPLAYED_AGE_SECONDS = 300;
const EXPANDED_ADVICE_COUNT = 3;
const INACTIVITY_TIMEOUT_SECONDS = 600;

export function drawOverview(status) {
  document.title = `${status.finding_count ? `(${status.finding_count}) ` : ""}proftail · ${status.host}`;
  setChildren(getElement("host"), `${status.host} · version ${status.version}`);
  setChildren(getElement("clock"), `as of ${new Date(status.time * 1000).toLocaleTimeString()}`);
  getElement("simulated").hidden = !status.simulated;
  for (const draw of [drawNotice, drawFindings, drawAdvice, drawDevices, drawWindows, drawRuns]) draw(status);
}

export const hasMultipleWorkloads = ({ devices, runs }) =>
  new Set([...devices, ...runs].map((row) => row.workload)).size > 1;

function drawNotice({ notice }) {
  getElement("notice").hidden = !notice;
  if (!notice) return;
  setChildren(
    getElement("notice"),
    createElement("h2", {}, notice.title),
    createElement("p", {}, escapeControlCharacters(notice.text)),
    createElement("p", {}, renderInlineCode(notice.advice)),
  );
}

function createCard(attributes, value, title, ...lines) {
  return createElement(
    attributes.href ? "a" : "div",
    attributes,
    value && createElement("b", {}, value),
    createElement("div", {}, createElement("strong", {}, insertLineBreaks(title)), lines),
  );
}

// Renders a finding's latency change, its share of a step, and the metadata changes since the last good run.
export function createFindingDetails({ before_seconds, after_seconds, lost_ratio, changes, device, devices }) {
  const prefix = devices.length > 1 ? `Device ${device}: ` : "";
  const cost = `${prefix}${formatDuration(before_seconds)} → ${formatDuration(after_seconds)} a call, ${formatPercent(lost_ratio)} of a step`;
  return createElement(
    "span",
    { class: "changes" },
    before_seconds && after_seconds && createElement("span", {}, cost),
    changes.map(({ what, before, after }) =>
      createBadge(escapeControlCharacters(`${what}: ${before} → ${after}`), "warn"),
    ),
  );
}

function drawFindings(status) {
  const { findings, past_findings, finding_count, devices, time } = status;
  const showWorkload = hasMultipleWorkloads(status);
  const createFindingCard = (finding) => {
    const { workload, kernel_id, kind, against, evidence } = finding;
    const age = time - (finding.last_kernel_timestamp ?? time);
    const isPast = past_findings.includes(finding);
    const target = kernel_id
      ? buildKernelParameters(workload, kernel_id, finding.device)
      : { workload, device: finding.devices.length === 1 && finding.devices[0], search: "" };
    const variant = isPast ? "past" : evidence.startsWith("same_") ? "" : "doubt";
    const key = encodeQuery({ workload, kernel_id, against, evidence, devices: !kernel_id && finding.devices });
    return createCard(
      { class: `card ${kind} ${variant}`, href: buildHash(target), "data-key": key },
      formatFactor(finding.ratio),
      finding.title,
      createMutedText(
        joinWithDots(
          finding.text,
          showWorkload && workload,
          (isPast || age > MIN_DISPLAYED_AGE_SECONDS) && `data from ${formatAge(age)}`,
        ),
      ),
      createFindingDetails(finding),
    );
  };
  const cards = [...findings, ...past_findings].map(createFindingCard);
  if (!cards.length && devices.length) cards.push(createNoFindingsCard(devices, time));
  cards.push(...createWarningCards(status));
  const heading = cards.length && { title: "What is wrong", note: formatPartialCount(findings.length, finding_count) };
  drawSection("findings", heading, createElement("div", { id: "findings", class: "cards" }, cards));
}

function createNoFindingsCard(devices, time) {
  const evaluatedDevices = devices.filter((device) => device.slowdown_ratio != null);
  if (!evaluatedDevices.length) {
    return createCard(
      { class: "card unknown" },
      null,
      "No verdict yet",
      createMutedText("A verdict needs a baseline, which is learned from data older than the window."),
    );
  }
  const age = time - Math.max(...evaluatedDevices.map((device) => device.last_kernel_timestamp ?? time));
  const isPast = evaluatedDevices.every((device) => device.stale);
  return createCard(
    { class: `card ${isPast ? "unknown" : "calm"}` },
    null,
    `Nothing ${isPast ? "had" : "has"} slowed down`,
    createMutedText(
      joinWithDots(
        "No kernel or device is clearly slower than its baseline or reference",
        (isPast || age > MIN_DISPLAYED_AGE_SECONDS) && `data from ${formatAge(age)}`,
      ),
    ),
  );
}

const hasFailed = (window) => window.last_outcome && window.last_outcome !== "success";

// True if no window has ended for two intervals plus `INACTIVITY_TIMEOUT_SECONDS`, which means a stalled scheduler.
const isOverdue = (window, time) =>
  window.interval_seconds &&
  time - Math.max(window.last_time ?? 0, window.scheduled_time ?? 0) >
    2 * window.interval_seconds + INACTIVITY_TIMEOUT_SECONDS;

function createWarningCards({ windows, incomplete_count, time }) {
  const createWarningCard = (sectionName, title, text) =>
    createCard(
      { class: "card doubt", href: buildHash({}), "data-show": sectionName, "data-key": title },
      null,
      title,
      createMutedText(text),
    );
  const windowWarnings = windows
    .filter((window) => hasFailed(window) || isOverdue(window, time))
    .map((window) =>
      createWarningCard(
        "windows",
        `Profiling windows of ${window.workload} ${hasFailed(window) ? "fail" : "are overdue"}`,
        joinWithDots(
          hasFailed(window) && (window.last_cause || window.last_outcome),
          window.last_success_time
            ? `last success ${formatAge(time - window.last_success_time)}`
            : "none has succeeded",
        ),
      ),
    );
  const incompleteWarning = createWarningCard(
    "runs",
    `${formatPlural(incomplete_count, "run")} not counted in full`,
    "Some executions are missing from the figures.",
  );
  return incomplete_count ? [...windowWarnings, incompleteWarning] : windowWarnings;
}

function drawAdvice(status) {
  const showWorkload = hasMultipleWorkloads(status);
  const createAdviceCard = ({ workload, title, text, share }) =>
    createCard(
      { class: "card advice", "data-key": `${workload} ${title}` },
      `${Math.round(share * 100)}%`,
      title,
      createMutedText(joinWithDots(text, showWorkload && workload)),
    );
  const createCardList = (items) => createElement("div", { class: "cards" }, items.map(createAdviceCard));
  const [expanded, collapsed] = [
    status.advice.slice(0, EXPANDED_ADVICE_COUNT),
    status.advice.slice(EXPANDED_ADVICE_COUNT),
  ];
  drawSection(
    "advice",
    expanded.length && {
      title: "What to try first",
      note: "by the share of profiled time at stake; proftail report adds the table of gaps, and fusions",
    },
    createCardList(expanded),
    collapsed.length > 0 &&
      createElement("details", {}, createElement("summary", {}, `${collapsed.length} more`), createCardList(collapsed)),
  );
}

function drawDevices(status) {
  const { devices, time } = status;
  const rows = devices.map((device) => ({
    ...device,
    step: device.steps ? device.step_seconds / device.steps : null,
    owner: joinWithDots(...["job_id", "user", "pod"].map((key) => device.run[key])),
  }));
  const showWorkload = hasMultipleWorkloads(status);
  const renderDeviceName = ({ workload, device, run, owner }) => [
    createElement(
      "a",
      { href: buildHash({ workload, device }), id: `device-${device}-${workload}` },
      `Device ${device}`,
    ),
    " ",
    createElement("span", { class: "muted minor" }, joinWithDots(run.chip, run.rank && `rank ${run.rank}`)),
    (showWorkload || owner) && createRemark(joinWithDots(showWorkload && workload, owner)),
  ];
  const createVerdictColumn = (title, key, windowCountKey, help) => ({
    title,
    style: "number",
    needs: key,
    help,
    cell: (row) => createVerdictBadge(row[key], row[windowCountKey]),
  });
  const renderLastKernelAge = ({ last_kernel_timestamp: timestamp, stale }) =>
    (stale ? (text) => createBadge(text, "warn") : createMutedText)(formatAge(timestamp && time - timestamp));
  const heading = rows.length && {
    title: "Where a step's time goes",
    note: "all profiled time so far",
    aside: createTimeSplitLegend(devices),
  };
  drawSection(
    "devices",
    heading,
    createPanel(
      "devices",
      createTable(
        [
          { title: "Device", style: "wrap short", cell: renderDeviceName },
          { title: "Time split", style: "wide", cell: createTimeSplit },
          {
            title: "Step",
            style: "number",
            needs: "step",
            help: "Mean step time. With ≈, steps were inferred from the kernels",
            cell: (row) => (row.inferred_steps ? "≈ " : "") + formatDuration(row.step),
          },
          createVerdictColumn(
            "vs baseline",
            "slowdown_ratio",
            "slow_windows",
            "Kernel time over the baseline for the same shapes",
          ),
          createVerdictColumn(
            "Drift",
            "drift_ratio",
            "drift_windows",
            "Kernel time over the reference, which does not adapt",
          ),
          createVerdictColumn(
            "vs peers",
            "straggler_ratio",
            "straggler_windows",
            "Kernel time over the median of the job's other devices",
          ),
          {
            title: "Clock",
            style: "number minor",
            needs: "frequency_hertz",
            cell: ({ frequency_hertz: hertz }) => (hertz ? `${Math.round(hertz / 1e6)} MHz` : MISSING_VALUE),
          },
          { title: "Last kernel", style: "number", cell: renderLastKernelAge },
        ],
        rows,
        { key: (row) => `${row.device} ${row.workload}` },
      ),
    ),
  );
}

function drawWindows({ windows, time }) {
  const createAgeColumn = (title, key) => ({
    title,
    style: "number",
    cell: (row) => (row[key] ? formatAge(time - row[key]) : "never"),
  });
  const renderLastOutcome = (row) => [
    row.last_outcome
      ? createBadge(row.last_outcome.replaceAll("_", " "), hasFailed(row) ? "warn" : "good")
      : MISSING_VALUE,
    isOverdue(row, time) && createBadge("overdue", "warn"),
    hasFailed(row) && createElement("span", { class: "trouble" }, escapeControlCharacters(row.last_cause)),
  ];
  const formatSuccessCount = ({ outcomes }) =>
    `${formatCount(outcomes.success ?? 0)} of ${formatCount(Object.values(outcomes).reduce((sum, count) => sum + count, 0))}`;
  drawSection(
    "windows",
    windows.length && { title: "Profiling windows" },
    createPanel(
      "windows",
      createTable(
        [
          { title: "Workload", style: "wrap short", cell: (row) => insertLineBreaks(row.workload) },
          { title: "Last", style: "wrap", cell: renderLastOutcome },
          createAgeColumn("Last success", "last_success_time"),
          {
            title: "Every",
            style: "number",
            needs: "interval_seconds",
            cell: (row) => (row.interval_seconds ? formatInterval(row.interval_seconds) : MISSING_VALUE),
          },
          { title: "Succeeded", style: "number", cell: formatSuccessCount },
          markMinor(createNumberColumn("Open", "open_seconds", formatDuration, "All time under the profiler")),
          createNumberColumn(
            "Stalled",
            "stall_seconds",
            formatDuration,
            "The least that starts and stops held up the job",
          ),
          markMinor(createNumberColumn("Written", "written_bytes", formatBytes)),
        ],
        windows,
        { key: (row) => row.workload },
      ),
    ),
  );
}

function drawRuns(status) {
  const { runs, run_count, time } = status;
  const isIncomplete = (run) => run.account?.verdict === "incomplete";
  const isInactive = (run) =>
    run.source === "msprof" &&
    ["reading", "idle"].includes(run.state) &&
    time - run.changed > INACTIVITY_TIMEOUT_SECONDS &&
    !run.backlog_bytes;
  const visibleRuns = [...runs]
    .sort((left, right) => isIncomplete(right) - isIncomplete(left))
    .slice(0, getRowLimit("runs"));
  const listDiagnostics = (run) => [
    isIncomplete(run) && `Incomplete: ${run.account.cause}.`,
    run.problem,
    !run.problem &&
      isInactive(run) &&
      "It has not ended: the job is idle or was killed. A killed job's last kernels are lost.",
  ];
  const renderPath = (run) => [
    createElement("span", { class: "code" }, insertLineBreaks(run.path)),
    listDiagnostics(run).map(
      (text) => text && createElement("span", { class: "trouble" }, escapeControlCharacters(text)),
    ),
  ];
  const renderState = (run) =>
    isIncomplete(run)
      ? createBadge("incomplete", "bad")
      : createBadge(run.state, run.problem ? "warn" : run.state === "reading" ? "good" : "");
  drawSection(
    "runs",
    runs.length && { title: "Runs", note: formatPartialCount(visibleRuns.length, run_count) },
    createPanel(
      "runs",
      createTable(
        [
          { title: "Path", style: "wrap", cell: renderPath },
          { title: "Source", style: "minor", cell: (run) => run.source },
          hasMultipleWorkloads(status) && {
            title: "Workload",
            style: "wrap short minor",
            cell: (run) => insertLineBreaks(run.workload),
          },
          { title: "State", cell: renderState },
          createNumberColumn("Counted", "kernels", formatCount, "Kernels and collectives, or benchmark results"),
          markMinor(createNumberColumn("Read", "read_bytes", formatBytes)),
          createNumberColumn("Backlog", "backlog_bytes", formatBytes, "On disk, but not read yet"),
          {
            title: "Changed",
            style: "number",
            cell: (run) => createMutedText(formatAge(run.changed ? time - run.changed : null)),
          },
        ],
        visibleRuns,
        { key: (run) => `${run.source} ${run.path}` },
      ),
    ),
    createShowMoreButton("runs", visibleRuns.length, runs.length),
  );
}
