// Keeping a page up to date: server-sent events, and asking again. Both rest while the tab is hidden.

import { request } from "./api.js";

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

async function visible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/** A response's events, as { event, id, data }. EventSource cannot send a key or a body. */
export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const blocks = (rest + piece.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const fields = block.split("\n").map((line) => /^(\w+): ?(.*)$/s.exec(line)?.slice(1));
      const event = Object.fromEntries(fields.filter(Boolean));
      if ("data" in event) yield event;
    }
  }
}

/**
 * Passes a stream's events to `onEvent` until `end`, and goes on from the last after any break.
 * `onLink` is given the error that broke it, and null once it is back.
 */
export async function follow(path, signal, onEvent, onLink) {
  let last;
  while (!signal.aborted) {
    await visible();
    // A browser has six connections to a host, which hidden tabs must not use up.
    const hidden = new AbortController();
    const either = AbortSignal.any([signal, hidden.signal]);
    document.addEventListener("visibilitychange", () => hidden.abort(), { signal: either });
    try {
      const response = await request(path, { signal: either, headers: last && { "Last-Event-ID": last } });
      onLink(null);
      for await (const { event, id, data } of eventsOf(response)) {
        if (event === "end") return;
        last = id;
        onEvent(event, JSON.parse(data));
      }
    } catch (error) {
      if (either.aborted) continue;
      onLink(error);
      if ([401, 403, 404].includes(error.status)) return;
    } finally {
      hidden.abort();
    }
    await sleep(1000);
  }
}

/** Calls `work` again and again, until `signal` aborts. `onLink` is as above. */
export async function every(seconds, signal, work, onLink) {
  while (true) {
    await sleep(1000 * seconds);
    await visible();
    if (signal.aborted) return;
    await work().then(
      () => onLink(null),
      (error) => signal.aborted || onLink(error),
    );
  }
}
