// Calling the service. Addresses are relative, so that it also works below a proxy's prefix.

export const KEY = "loraworks.key";
export const DRAFTS = "loraworks.draft"; // the start of each one's name

export class ApiError extends Error {
  /** A status of 0 means that there was no answer. */
  constructor(status, { message, param, code } = {}) {
    super(
      message ??
        (status
          ? `The service answered with status ${status}. Try again, or look at its log.`
          : "The service is not answering. Check that `loraworks serve` is running."),
    );
    Object.assign(this, { status, param, code });
  }
}

export const storedKey = () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);

export const storeKey = (key, remember) => (remember ? localStorage : sessionStorage).setItem(KEY, key);

export function forgetDrafts() {
  for (const name of Object.keys(sessionStorage)) if (name.startsWith(DRAFTS)) sessionStorage.removeItem(name);
}

export function forgetKey() {
  for (const storage of [sessionStorage, localStorage]) storage.removeItem(KEY);
  forgetDrafts();
}

/** A path is under /api/v1, unless it starts with a slash. */
export const addressOf = (path) =>
  new URL(path.startsWith("/") ? `.${path}` : `api/v1/${path}`, location.href);

export const projectPath = (id, ...rest) => ["projects", encodeURIComponent(id), ...rest].join("/");

export const datasetPath = (id) => `datasets/${encodeURIComponent(id)}`;

export const artifactPath = (id, name) =>
  projectPath(id, "artifacts", ...name.split("/").map(encodeURIComponent));

const authorization = (key = storedKey()) => (key ? { Authorization: `Bearer ${key}` } : {});

function refusal(status, text, signingIn) {
  if (status === 401 && !signingIn) dispatchEvent(new Event("keyneeded"));
  try {
    return new ApiError(status, JSON.parse(text).error);
  } catch {
    return new ApiError(status);
  }
}

export async function request(path, { method, body, headers, signal, key } = {}) {
  const options = { method: method ?? (body ? "POST" : "GET"), signal };
  options.headers = {
    ...authorization(key),
    ...(body && { "Content-Type": "application/json" }),
    ...headers,
  };
  const response = await fetch(addressOf(path), { ...options, body: JSON.stringify(body) }).catch((error) => {
    throw signal?.aborted ? error : new ApiError(0);
  });
  if (!response.ok) throw refusal(response.status, await response.text(), key);
  return response;
}

export async function api(path, options) {
  const response = await request(path, options);
  return response.status === 204 ? null : response.json();
}

/** An answer, or null if what was asked for has been deleted or is another key's. */
export const unlessGone = (asked) =>
  asked.catch((error) => {
    if (error.status !== 404) throw error;
    return null;
  });

/** With XMLHttpRequest, as fetch cannot say how much has been sent. */
export function upload(file, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const [call, form] = [new XMLHttpRequest(), new FormData()];
    form.append("file", file);
    call.open("POST", addressOf("datasets"));
    for (const header of Object.entries(authorization())) call.setRequestHeader(...header);
    call.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    call.onload = () =>
      call.status === 201 ? resolve(JSON.parse(call.response)) : reject(refusal(call.status, call.response));
    call.onerror = () => {
      const message =
        "The upload broke off. Drop one file, not a folder, that is within the service's size limit.";
      reject(new ApiError(0, { message }));
    };
    call.onabort = () => reject(signal.reason);
    signal.addEventListener("abort", () => call.abort());
    call.send(form);
  });
}

/** A link cannot send a key, so with one the file is fetched whole first. */
export async function download(path) {
  const link = document.createElement("a");
  link.download = decodeURIComponent(path.split("/").at(-1));
  link.href = storedKey() ? URL.createObjectURL(await (await request(path)).blob()) : addressOf(path);
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
