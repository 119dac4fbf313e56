// Entry point: polls the JSON API, renders the responses, and handles click and keyboard events.

import { buildHash, buildKernelParameters, decodeQuery, encodeQuery, getRowLimit, getViewState } from "./address.js";
import { getElement, setChildren } from "./dom.js";
import { drawLists } from "./lists.js";
import { drawOverview } from "./overview.js";
import { drawKernel, drawMessage } from "./panel.js";

const REFRESH_MS = 2000;
const TIMEOUT_MS = 10000;

let responsesByUrl = new Map(); // Keyed by URL, so that no response is shown under different filters.
let openKernelKey;
let isPaused = false;
let isClosingPanel = false; // The panel has closed, but the URL fragment is not updated yet.
let refreshTimer;
let latestRequestId = 0;

function listRequests() {
  const { workload, device, search, sort, order, kernel, ...rest } = getViewState();
  const buildListQuery = (listName) => ({ workload, search, limit: getRowLimit(listName) });
  const queries = {
    status: {},
    kernels: { ...buildListQuery("kernels"), device, sort, order },
    collectives: { ...buildListQuery("collectives"), device },
    ...(device
      ? {}
      : { ttk: buildListQuery("ttk"), catlass: buildListQuery("catlass"), pypto: buildListQuery("pypto") }),
    ...(workload && device && { history: { workload, device } }),
    ...(kernel && { kernel: { workload: rest.in, id: kernel, device: rest.on } }),
  };
  return Object.entries(queries).map(([route, query]) => [route, `api/v1/${route}?${encodeQuery(query)}`]);
}

const getResponses = () =>
  Object.fromEntries(listRequests().map(([route, relativeUrl]) => [route, responsesByUrl.get(relativeUrl)]));

async function fetchResponse([, relativeUrl]) {
  // The base URL omits the credentials, because `fetch` rejects a URL that contains them.
  const url = new URL(relativeUrl, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.headers.get("Content-Type")?.startsWith("application/json")) return [relativeUrl, await response.json()];
  throw new Error(`${response.status} ${(await response.text()).slice(0, 100).trim()}`);
}

async function refreshPage() {
  clearTimeout(refreshTimer);
  const requestId = ++latestRequestId;
  const result = await Promise.all(listRequests().map(fetchResponse)).catch((error) => error);
  if (requestId !== latestRequestId) return;
  refreshTimer = setTimeout(handleTimer, REFRESH_MS);
  const hasFailed = !Array.isArray(result);
  if (!hasFailed) responsesByUrl = new Map(result);
  for (const banner of [getElement("offline"), getElement("detail-offline")]) {
    banner.hidden = !hasFailed;
    if (hasFailed)
      setChildren(banner, `No answer from the daemon (${result.message}). Retrying; what is shown may be old.`);
  }
  document.body.classList.toggle("offline", hasFailed);
  drawPage();
}

function handleTimer() {
  if (isPaused || document.hidden) refreshTimer = setTimeout(handleTimer, REFRESH_MS);
  else refreshPage();
}

function drawPage() {
  const { status, kernel, ...lists } = getResponses();
  getElement("lists").removeAttribute("aria-busy");
  if (getViewState().kernel && !kernel) drawMessage("Kernel", "Waiting for the daemon.");
  if (!status) return;
  // Pin the device, since the default can change between responses.
  if (kernel?.device && !getViewState().on) {
    history.replaceState(history.state, "", buildHash({ on: kernel.device }));
    responsesByUrl.set(new Map(listRequests()).get("kernel"), kernel);
  }
  drawOverview(status);
  drawLists(status, lists);
  if (kernel) drawKernel(kernel, status);
}

// Applies the URL fragment. The panel opens and closes immediately, without waiting for a response.
function applyViewState() {
  const { kernel, search = "", ...rest } = getViewState();
  const kernelKey = kernel && `${kernel} ${rest.in}`;
  isClosingPanel = false;
  if (getElement("search").value !== search) getElement("search").value = search;
  if (!kernel) getElement("detail").close();
  else if (kernelKey !== openKernelKey || !getElement("detail").open) {
    drawMessage("Kernel", "Waiting for the daemon.");
    if (!getElement("detail").open) getElement("detail").showModal();
    getElement("detail").scrollTo(0, 0);
  }
  openKernelKey = kernelKey;
  if (!getResponses().kernels) getElement("lists").setAttribute("aria-busy", true);
  return refreshPage();
}

function updateViewState(changes) {
  history.replaceState(history.state, "", buildHash(changes));
  applyViewState();
}

// Pushes a history entry, unless `hash` is unchanged or the panel is open.
async function followLink({ hash, dataset }) {
  if (dataset.show) return getElement(`${dataset.show}-section`).scrollIntoView();
  const opens = Boolean(decodeQuery(hash.slice(1)).kernel);
  if (getViewState().kernel || hash === location.hash) history.replaceState(history.state, "", hash || "#");
  else history.pushState({ opens }, "", hash || "#");
  await applyViewState();
  if (!opens) getElement("lists").scrollIntoView();
}

addEventListener("click", (event) => {
  const { target } = event;
  if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  const button = target.closest("[data-choose]");
  const row = getSelection().isCollapsed ? target.closest("tr.link") : null;
  const anchor = target.closest('a[href^="#"]') ?? row?.querySelector("a");
  if (button) updateViewState(decodeQuery(button.dataset.choose));
  else if (anchor) {
    event.preventDefault();
    anchor.focus({ preventScroll: true }); // The dialog restores the focus to this link when it closes.
    followLink(anchor);
  } else if (target === getElement("close") || target === getElement("detail")) getElement("detail").close();
});
getElement("detail").addEventListener("close", () => {
  if (!getViewState().kernel || isClosingPanel || getElement("detail").open) return;
  isClosingPanel = true;
  if (history.state?.opens) history.back();
  else updateViewState(buildKernelParameters());
});
getElement("search").addEventListener("input", () => updateViewState({ search: getElement("search").value }));
getElement("scope").addEventListener("change", () =>
  updateViewState({ workload: "", device: "", ...decodeQuery(getElement("scope").value) }),
);
getElement("pause").addEventListener("click", () => {
  isPaused = !isPaused;
  getElement("pause").setAttribute("aria-pressed", isPaused);
  getElement("pause").textContent = isPaused ? "Resume" : "Pause";
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === getElement("search")) return;
  event.preventDefault();
  getElement("search").focus();
});
addEventListener("hashchange", applyViewState);
applyViewState();
