// Stores the view state in the URL fragment, so that any view can be shared or reloaded.

const DEFAULT_ROW_LIMIT = 15;

export const decodeQuery = (text) => Object.fromEntries(new URLSearchParams(text));
export const encodeQuery = (values) => `${new URLSearchParams(Object.entries(values).filter(([, value]) => value))}`;
export const getViewState = () => decodeQuery(location.hash.slice(1));
export const buildHash = (changes) => `#${encodeQuery({ ...getViewState(), ...changes })}`;
export const buildKernelParameters = (workload, id, device) => ({ in: workload, kernel: id, on: device });

// Returns the maximum number of rows to show in the list `listName`.
export function getRowLimit(listName) {
  const requestedLimit = getViewState()[`more-${listName}`];
  return /^[1-9]\d{0,5}$/.test(requestedLimit) ? Number(requestedLimit) : DEFAULT_ROW_LIMIT;
}
